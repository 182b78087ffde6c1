"""The decoding results of one GPU as Markdown."""

from collections.abc import Sequence

from benchmarks import markdown
from benchmarks.generation.workloads import DECODING, NO_CUDNN, PEERS
from benchmarks.results import Row
from benchmarks.step_results import Cells, by_workload, judge, ratio, value

KERNEL = "decoding"  # This is the results file's name for the benchmark.
COLUMNS = (
    *("Workload", "Provider", "ms a token", "Speed-up", "Time / floor", "First call", "Start-up", "Peak", "Idle"),
    *("Logit error", "Target", "Met"),
)
LEGEND = f"Speed-up is against {NO_CUDNN}. The first call and its start-up are in seconds, and the peak is in GiB."


def decoding_table(rows: Sequence[Row]) -> str:
    lines = [
        _line(name, cells, provider)
        for name, cells in by_workload(rows, KERNEL, DECODING).items()
        for provider in dict.fromkeys([*PEERS, *sorted(set(cells) - {"floor"}), "floor"])
        if provider in cells
    ]
    notes = "\n".join(
        f"- {markdown.escape(f'{row.configuration}, {row.provider}: {row.note}')}"
        for row in rows
        if row.kernel == KERNEL and row.metric == "time_ms" and row.note
    )
    return "\n\n".join(filter(None, [LEGEND, markdown.table(COLUMNS, lines), notes])) if lines else ""


def _line(name: str, cells: Cells, provider: str) -> list[str]:
    time, idle = cells[provider].get("time_ms"), value(cells, provider, "idle_share")
    target = DECODING[name].target if name in DECODING and provider not in (*PEERS, "floor") else None
    return [
        name,
        provider,
        "not run" if time is None else markdown.FAILURES.get(time.status) or markdown.number(time.value),
        markdown.number(ratio(cells, "time_ms", NO_CUDNN, provider), 1),
        markdown.number(ratio(cells, "time_ms", provider, "floor"), 1),
        *(markdown.number(value(cells, provider, metric), 1) for metric in ("first_call_s", "start_up_s", "peak_gib")),
        "-" if idle is None else f"{idle:.0%}",
        markdown.number(value(cells, provider, "logit_error"), 4),
        *judge(target, cells, provider),
    ]
