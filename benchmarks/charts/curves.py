"""Loss curves, and their differences from stock's."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from benchmarks.charts import style

LINES = {
    "stock": {"label": "stock", "color": style.PROVIDERS["eager"][1], "linewidth": 3.5},
    "reordered": {"label": "stock, another data order", "color": style.PROVIDERS["liger"][1], "linewidth": 1.2},
    "patched": {"label": "LIGER_KERNELS=all", "color": style.PROVIDERS["ours"][1], "linewidth": 1.2},
}


def check_path(path: Path) -> None:
    """Refuses a bad path before the training, and not after it."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} does not end in an image format such as .png or .svg")
    path.parent.mkdir(parents=True, exist_ok=True)


def draw(panels: dict[str, dict[str, dict[int, float]]], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    grid = figure.subplots(2, len(panels), sharex=True, height_ratios=(2, 1), squeeze=False)
    for (above, below), (panel, curves) in zip(grid.T, panels.items(), strict=True):
        for name, curve in curves.items():
            above.plot(list(curve), list(curve.values()), **LINES[name])
            below.plot(list(curve), [loss - curves["stock"][step] for step, loss in curve.items()], **LINES[name])
        above.set_title(f"{panel.capitalize()} loss" + ", smoothed" * (panel == "training"))
        below.set(xlabel="step", ylabel="difference from stock")
    style.save(figure, title, path)
