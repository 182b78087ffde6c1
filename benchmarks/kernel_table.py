"""The kernel results of one GPU as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks import markdown
from benchmarks.operations.catalogue import BENCHMARKS, PROVIDERS
from benchmarks.results import Row

Cells = dict[tuple[str, str, str], Row]  # by provider, mode and metric
MODE_NAMES = {"forward": "Forward", "backward": "Backward", "both": "Forward and backward"}


def by_case(rows: Iterable[Row]) -> dict[tuple[str, str], Cells]:
    """Groups the rows by kernel and size, in the catalogue's order."""
    rows = list(rows)
    cases: dict[tuple[str, str], Cells] = {}
    for kernel in BENCHMARKS:
        for row in rows:
            if row.kernel == kernel:
                cases.setdefault((kernel, row.size), {})[row.provider, row.mode, row.metric] = row
    return cases


def kernel_table(rows: Sequence[Row], mode: str = "both") -> str:
    cases = by_case(rows)
    providers = [name for name in PROVIDERS if any(key[0] == name for cells in cases.values() for key in cells)]
    gpu, cpu = [], []
    for (kernel, size), cells in cases.items():
        if BENCHMARKS[kernel].cpu_time:
            pairs = [[(name, "both", "host_us"), (name, "no_grad", "host_us")] for name in providers]
            cpu.append([f"{kernel} {size}", *(_cell(cells, *pair, decimals=(0, 0)) for pair in pairs)])
        else:
            pairs = [[(name, mode, "time_ms"), (name, mode, "peak_gib")] for name in providers]
            gpu.append([f"{kernel} {size}", *(_cell(cells, *pair) for pair in pairs), *_ratios(cells, mode)])
    parts = []
    if gpu:
        header = ["Kernel and size", *providers, "Ours / floor", "Ours / best peer"]
        parts += [f"{MODE_NAMES[mode]}. Cells are ms / extra GiB.", markdown.table(header, gpu)]
    if cpu:
        caption = "CPU time. Cells are microseconds for forward and backward / under no_grad."
        parts += [caption, markdown.table(["Kernel and size", *providers], cpu)]
    notes = dict.fromkeys(
        f"- {markdown.escape(f'{row.kernel}, {row.provider}: {row.note}')}"
        for row in rows
        if row.kernel in BENCHMARKS and row.note
    )
    return "\n\n".join([*parts, "\n".join(notes)]).strip()


def _cell(cells: Cells, *keys: tuple[str, str, str], decimals: tuple[int, int] = (3, 2)) -> str:
    found = [(cells[key], places) for key, places in zip(keys, decimals, strict=True) if key in cells]
    if failed := [row.status for row, _ in found if row.status != "ok"]:
        return markdown.FAILURES[failed[0]]
    return " / ".join(f"{row.value:.{places}f}" for row, places in found) or "-"


def _ratios(cells: Cells, mode: str) -> list[str]:
    times = {key[0]: row.value for key, row in cells.items() if key[1:] == (mode, "time_ms") and row.value}
    ours, floor = times.pop("ours", None), times.pop("floor", None)
    return [f"{ours / other:.2f}" if ours and other else "-" for other in (floor, min(times.values(), default=None))]
