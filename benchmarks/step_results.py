"""The step rows of one GPU, looked up by workload, provider and metric, and judged against the targets."""

from collections.abc import Iterable

from benchmarks.results import Row
from benchmarks.training.workloads import PEERS, WORKLOADS, Target

LOSS_TOLERANCE = 0.01
LOSSES = ("first_loss", "mean_loss", "last_loss")
Cells = dict[str, dict[str, Row]]  # by provider, then metric


def by_workload(rows: Iterable[Row], kernel: str = "step", order: Iterable[str] = WORKLOADS) -> dict[str, Cells]:
    workloads: dict[str, Cells] = {name: {} for name in order}
    for row in rows:
        if row.kernel == kernel:
            workloads.setdefault(row.configuration, {}).setdefault(row.provider, {})[row.metric] = row
    return {name: cells for name, cells in workloads.items() if cells}


def value(cells: Cells, provider: str, metric: str) -> float | None:
    row = cells.get(provider, {}).get(metric)
    return row.value if row else None


def ratio(cells: Cells, metric: str, numerator: str, denominator: str) -> float | None:
    above, below = value(cells, numerator, metric), value(cells, denominator, metric)
    return above / below if above is not None and below else None


def best_peer(cells: Cells) -> str | None:
    """The fastest provider that is not ours. It may be eager."""
    times = {peer: time for peer in PEERS if (time := value(cells, peer, "time_ms"))}
    return min(times, key=times.__getitem__, default=None)


def baseline(name: str, cells: Cells) -> str:
    """Whose results the others must agree with: eager's, or the target's peer's where eager has none."""
    target = WORKLOADS[name].target if name in WORKLOADS else None
    return target.peer if target and value(cells, "eager", "last_loss") is None else "eager"


def loss_disagreements(rows: Iterable[Row]) -> list[str]:
    return [
        f"{name}, {provider}: {metric} is {share:.3f} of {baseline(name, cells)}'s"
        for name, cells in by_workload(rows).items()
        for provider in cells
        for metric in LOSSES
        if (share := ratio(cells, metric, provider, baseline(name, cells))) is not None
        and abs(share - 1) > LOSS_TOLERANCE
    ]


def verdict(name: str, cells: Cells, ours: str) -> tuple[str, str]:
    return judge(WORKLOADS[name].target if name in WORKLOADS else None, cells, ours)


def judge(target: Target | None, cells: Cells, ours: str) -> tuple[str, str]:
    """The target in words, and whether it was met."""
    if target is None or ours == target.peer:
        return "-", "-"
    text = f"{target.speed_up:.2f} x {target.peer}"
    text += f", memory {target.working_memory:.2f}" if target.working_memory else ""
    text += f", peak {target.peak_share:.2f}" if target.peak_share else ""
    text += f", {target.peak_gib:.1f} GiB" if target.peak_gib else ""
    speed_up = ratio(cells, "time_ms", target.peer, ours)
    if speed_up is None:
        return text, "-"
    limits = [
        (ratio(cells, "working_gib", ours, target.peer), target.working_memory),
        (ratio(cells, "peak_gib", ours, target.peer), target.peak_share),
        (value(cells, ours, "peak_gib"), target.peak_gib),
    ]
    too_large = any(used and limit and used > limit for used, limit in limits)
    missed = ["speed"] * (speed_up < target.speed_up) + ["memory"] * too_large
    return text, f"no: {', '.join(missed)}" if missed else "yes"
