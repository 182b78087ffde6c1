"""The step results of one GPU as Markdown: the dense workloads, then the jobs."""

from collections.abc import Sequence

from benchmarks import markdown
from benchmarks.markdown import number
from benchmarks.results import Row
from benchmarks.step_results import LOSSES, Cells, baseline, by_workload, loss_disagreements, ratio, value, verdict
from benchmarks.training.workloads import DENSE_PEERS, JOBS, PEERS

JOB_COLUMNS = (
    *("Job", "Provider", "ms", "Speed-up", "Peak", "With warm-up", "Working", "Idle"),
    *("Loss diff", "Gradient", "Target", "Met"),
)


def step_table(rows: Sequence[Row]) -> str:
    workloads = by_workload(rows)
    parts = _dense_tables({name: cells for name, cells in workloads.items() if name not in JOBS})
    parts += _job_table({name: cells for name, cells in workloads.items() if name in JOBS})
    notes = [
        f"{row.configuration}, {row.provider}: {row.note}"
        for row in rows
        if row.kernel == "step" and row.metric == "time_ms" and row.note
    ]
    notes += [f"WRONG LOSS: {text}" for text in loss_disagreements(rows)]
    if notes:
        parts.append("\n".join(f"- {markdown.escape(note)}" for note in notes))
    return "\n\n".join(parts)


def _dense_tables(workloads: dict[str, Cells]) -> list[str]:
    if not workloads:
        return []
    present = dict.fromkeys(provider for cells in workloads.values() for provider in cells)
    ours = [provider for provider in present if provider not in (*PEERS, "floor")]
    providers = [provider for provider in PEERS if provider in present] + ours
    measurements = [
        [name, *(_cell(cells, provider) for provider in providers), number(value(cells, "floor", "time_ms"), 1)]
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
        header = ["Workload", *DENSE_PEERS, "Time / floor", "Memory / liger", "Memory / eager", "Target", "Met"]
        parts += ["Our speed-up over each peer, and our working memory.", markdown.table(header, comparisons)]
    return parts


def _job_table(workloads: dict[str, Cells]) -> list[str]:
    lines = [
        _job_line(name, cells, provider)
        for name, cells in workloads.items()
        for provider in sorted(set(cells) - {"floor"}, key=lambda provider: (provider not in PEERS, provider))
    ]
    legend = (
        "Memory is in GiB. Speed-up, the largest loss difference and the gradient's norm are against eager, or "
        "against the target's peer where eager has no result."
    )
    return [legend, markdown.table(JOB_COLUMNS, lines)] if lines else []


def _job_line(name: str, cells: Cells, provider: str) -> list[str]:
    peer, time, idle = baseline(name, cells), cells[provider].get("time_ms"), value(cells, provider, "idle_share")
    losses = [(value(cells, provider, metric), value(cells, peer, metric)) for metric in LOSSES]
    differences = [abs(own - other) for own, other in losses if own is not None and other is not None]
    return [
        name,
        provider,
        "not run" if time is None else markdown.FAILURES.get(time.status) or number(time.value, 1),
        number(ratio(cells, "time_ms", peer, provider)),
        *(number(value(cells, provider, metric), 1) for metric in ("peak_gib", "run_peak_gib", "working_gib")),
        "-" if idle is None else f"{idle:.0%}",
        number(max(differences, default=None), 4),
        number(ratio(cells, "gradient_norm", provider, peer), 3),
        *(("-", "-") if provider in PEERS else verdict(name, cells, provider)),
    ]


def _cell(cells: Cells, provider: str) -> str:
    row = cells.get(provider, {}).get("time_ms")
    if row is None:
        return "not run"
    peak = value(cells, provider, "peak_gib")
    return markdown.FAILURES.get(row.status) or f"{number(row.value, 1)} / {number(peak, 1)}"


def _comparison(name: str, cells: Cells, ours: str) -> list[str]:
    ratios = [ratio(cells, "time_ms", peer, ours) for peer in DENSE_PEERS]
    ratios += [ratio(cells, "time_ms", ours, "floor")]
    ratios += [ratio(cells, "working_gib", ours, peer) for peer in ("liger", "eager")]
    return [name if ours == "ours" else f"{name} {ours}", *map(number, ratios), *verdict(name, cells, ours)]
