"""Time and memory against the peers, for steps and for each kernel."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.charts import style
from benchmarks.kernel_table import MODE_NAMES, by_case
from benchmarks.operations.catalogue import BENCHMARKS
from benchmarks.results import Row
from benchmarks.step_results import by_workload
from benchmarks.training.workloads import JOBS

STEP_PANELS = {"time_ms": ("Step time, ms", ".0f"), "peak_gib": ("Peak memory, GiB", ".1f")}
KERNEL_UNITS = {"time_ms": ("ms", ".3g"), "peak_gib": ("extra GiB", ".2f"), "host_us": ("CPU microseconds", ".0f")}


def draw_steps(rows: Sequence[Row], folder: Path) -> list[Path]:
    """Training steps. The jobs as people run them come first, led by those under a trainer."""
    # Steps that generate are on another scale, beside which the other bars would vanish.
    measured = by_workload(row for row in rows if row.mode not in ("decode", "grpo"))
    first = sorted(JOBS, key=lambda name: not JOBS[name].under_trainer)
    workloads = {name: measured[name] for name in (*first, *measured) if name in measured}
    present = {provider for cells in workloads.values() for provider in cells} - {"floor"}
    providers = [provider for provider in style.PROVIDERS if provider in present]
    if not providers:
        return []
    most = max(len(cells.keys() & set(providers)) for cells in workloads.values())
    figure = Figure(figsize=(10, 1.4 + 0.17 * most * len(workloads)), layout="constrained")
    for axes, (metric, (title, number)) in zip(figure.subplots(1, 2, sharey=True), STEP_PANELS.items(), strict=True):
        groups = {
            name: {provider: cell[metric] for provider, cell in cells.items() if metric in cell}
            for name, cells in workloads.items()
        }
        style.grouped_bars(axes, groups, providers, number)
        axes.set_title(title)
    style.save(figure, f"One training step on {rows[0].gpu} (shorter is better)", folder / "steps.png")
    return [folder / "steps.png"]


def draw_kernels(rows: Sequence[Row], folder: Path) -> list[Path]:
    paths = []
    for kernel, benchmark in BENCHMARKS.items():
        sizes = {size: cells for (name, size), cells in by_case(rows).items() if name == kernel}
        present = {provider for cells in sizes.values() for provider, _, _ in cells}
        providers = [provider for provider in style.PROVIDERS if provider in present]
        if not providers:
            continue
        lines = len({metric for _, metric in benchmark.measurements})
        figure = Figure(figsize=(12, 0.8 + lines * (0.8 + 0.16 * len(providers) * len(sizes))), layout="constrained")
        panels = figure.subplots(lines, len(benchmark.measurements) // lines, sharey=True, squeeze=False)
        for axes, (mode, metric) in zip(panels.flat, benchmark.measurements, strict=True):
            groups = {
                size: {key[0]: row for key, row in cells.items() if key[1:] == (mode, metric)}
                for size, cells in sizes.items()
            }
            unit, number = KERNEL_UNITS[metric]
            style.grouped_bars(axes, groups, providers, number)
            axes.set_title(f"{MODE_NAMES.get(mode, mode)}, {unit}", fontsize=10)
        paths.append(folder / "kernels" / f"{kernel}.png")
        style.save(figure, f"{kernel} ({benchmark.configuration}) on {rows[0].gpu}", paths[-1])
    return paths
