"""The README's picture: a few jobs in plain words, each against stock and its best peer."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.charts import style
from benchmarks.results import Row
from benchmarks.step_results import best_peer, by_workload, ratio, value

JOBS = {
    "trl-sft": "LoRA SFT with TRL",
    "trl-qlora": "QLoRA SFT with TRL",
    "trl-dpo": "LoRA DPO with TRL",
    "trl-grpo": "LoRA GRPO with TRL",
    "vlm": "LoRA on images and text",
    "fsdp": "Full fine-tuning under FSDP",
    "packed": "Packed documents",
    "llama-1b": "Pre-training with no padding",
    "padded-kept": "Padded, keeping the outputs",
}
PEER_NAMES = {"compile": "torch.compile", "liger": "liger-kernel", "expert": "liger-kernel + flash attention"}
HEIGHT = 0.28


def draw_headline(rows: Sequence[Row], folder: Path) -> list[Path]:
    """A bar's length is its time as a share of stock's, so that all the jobs fit on one scale."""
    measured = by_workload(rows)
    jobs = {
        text: measured[name] for name, text in JOBS.items() if ratio(measured.get(name, {}), "time_ms", "ours", "eager")
    }
    if not jobs:
        return []
    figure = Figure(figsize=(7.5, 0.9 + 0.52 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    for offset, (series, legend) in enumerate(
        {"eager": "stock", "liger": "best peer", "ours": "liger-autopatch"}.items()
    ):
        places, shares, labels = [], [], []
        for place, cells in enumerate(jobs.values()):
            provider = best_peer({x: cells[x] for x in PEER_NAMES if x in cells}) if series == "liger" else series
            if provider is not None:
                places.append(place + (offset - 1) * HEIGHT)
                shares.append(ratio(cells, "time_ms", provider, "eager"))
                note = f"{1 / shares[-1]:.1f} x as fast as stock" if series == "ours" else PEER_NAMES.get(provider)
                labels.append(", ".join(filter(None, [f"{value(cells, provider, 'time_ms'):,.0f} ms", note])))
        bars = axes.barh(places, shares, HEIGHT, color=style.PROVIDERS[series][1], label=legend)
        axes.bar_label(bars, labels, padding=3, fontsize=8, fontweight="bold" if series == "ours" else "normal")
    axes.set_yticks(range(len(jobs)), jobs)
    axes.set_ylim(len(jobs) - 0.5, -0.5)
    axes.margins(x=0.8)
    axes.set_xticks([])
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    style.save(figure, f"One training step on {rows[0].gpu} (shorter is better)", folder / "headline.png")
    return [folder / "headline.png"]
