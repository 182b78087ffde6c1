"""The step results of one GPU as Markdown: the measurements, then ours against its peers and targets."""

from collections.abc import Iterable, Sequence

from benchmarks import markdown
from benchmarks.results import Row
from benchmarks.training.providers import PEERS
from benchmarks.training.workloads import WORKLOADS

LOSS_TOLERANCE = 0.01
Cells = dict[str, dict[str, Row]]  # by provider, then metric


def by_workload(rows: Iterable[Row]) -> dict[str, Cells]:
    workloads: dict[str, Cells] = {name: {} for name in WORKLOADS}
    for row in rows:
        if row.kernel == "step":
            workloads.setdefault(row.configuration, {}).setdefault(row.provider, {})[row.metric] = row
    return {name: cells for name, cells in workloads.items() if cells}


def value(cells: Cells, provider: str, metric: str) -> float | None:
    row = cells.get(provider, {}).get(metric)
    return row.value if row else None


def ratio(cells: Cells, metric: str, numerator: str, denominator: str) -> float | None:
    above, below = value(cells, numerator, metric), value(cells, denominator, metric)
    return above / below if above is not None and below else None


def loss_disagreements(rows: Iterable[Row]) -> list[str]:
    return [
        f"{name}, {provider}: {metric} is {share:.3f} of eager's"
        for name, cells in by_workload(rows).items()
        for provider in cells
        for metric in ("first_loss", "last_loss")
        if (share := ratio(cells, metric, provider, "eager")) is not None and abs(share - 1) > LOSS_TOLERANCE
    ]


def step_table(rows: Sequence[Row]) -> str:
    workloads = by_workload(rows)
    if not workloads:
        return ""
    present = dict.fromkeys(provider for cells in workloads.values() for provider in cells)
    ours = [provider for provider in present if provider not in (*PEERS, "floor")]
    providers = [provider for provider in PEERS if provider in present] + ours
    measurements = [
        [name, *(_cell(cells, provider) for provider in providers), _number(value(cells, "floor", "time_ms"), 1)]
        for name, cells in workloads.items()
    ]
    parts = ["Cells are ms a step / peak GiB.", markdown.table(["Workload", *providers, "Floor ms"], measurements)]
    comparisons = [
        _comparison(name, cells, provider)
        for name, cells in workloads.items()
        for provider in ours
        if value(cells, provider, "time_ms")
    ]
    if comparisons:
        header = ["Workload", *PEERS, "Time / floor", "Memory / liger", "Memory / eager", "Target", "Met"]
        parts += ["Our speed-up over each peer, and our working memory.", markdown.table(header, comparisons)]
    notes = [
        f"{row.configuration}, {row.provider}: {row.note}"
        for row in rows
        if row.kernel == "step" and row.metric == "time_ms" and row.note
    ]
    notes += [f"WRONG LOSS: {text}" for text in loss_disagreements(rows)]
    if notes:
        parts.append("\n".join(f"- {markdown.escape(note)}" for note in notes))
    return "\n\n".join(parts)


def _number(number: float | None, decimals: int = 2) -> str:
    return "-" if number is None else f"{number:.{decimals}f}"


def _cell(cells: Cells, provider: str) -> str:
    row = cells.get(provider, {}).get("time_ms")
    if row is None:
        return "not run"
    peak = value(cells, provider, "peak_gib")
    return markdown.FAILURES.get(row.status) or f"{_number(row.value, 1)} / {_number(peak, 1)}"


def _comparison(name: str, cells: Cells, ours: str) -> list[str]:
    ratios = [ratio(cells, "time_ms", peer, ours) for peer in PEERS]
    ratios += [ratio(cells, "time_ms", ours, "floor")]
    ratios += [ratio(cells, "working_gib", ours, peer) for peer in ("liger", "eager")]
    return [name if ours == "ours" else f"{name} {ours}", *map(_number, ratios), *_verdict(name, cells, ours)]


def _verdict(name: str, cells: Cells, ours: str) -> tuple[str, str]:
    target = WORKLOADS[name].target if name in WORKLOADS else None
    if target is None:
        return "-", "-"
    text = f"{target.speed_up:.2f} x {target.peer}"
    text += f", memory {target.working_memory:.2f}" if target.working_memory else ""
    speed_up, memory = ratio(cells, "time_ms", target.peer, ours), ratio(cells, "working_gib", ours, target.peer)
    if speed_up is None:
        return text, "-"
    too_large = target.working_memory and memory and memory > target.working_memory
    missed = ["speed"] * (speed_up < target.speed_up) + ["memory"] * bool(too_large)
    return text, f"no: {', '.join(missed)}" if missed else "yes"
