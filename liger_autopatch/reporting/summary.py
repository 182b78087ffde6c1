"""The summary: what runs and what costs the job most, and when the job has settled enough to say so."""

from __future__ import annotations

import textwrap
import time
from dataclasses import dataclass, field

from .costs import costs_of
from .records import Report, describe_shared, describe_skipped, kernels_of

QUIET_PASSES = 30  # A job has settled after this many training passes with no new kernel or reason.
MOST_PASSES, MOST_SECONDS = 200, 300.0  # A job that keeps changing, is slow or never trains waits no longer.
MOST_COSTS = 2
_WIDTH = 90  # The first line also has the package's name before it.


@dataclass
class Settling:
    """Counts only passes with gradients, since a job may evaluate or generate for a long time before it trains."""

    passes: int = 0
    quiet_passes: int = 0
    started: float = field(default_factory=lambda: time.monotonic())

    def note_pass(self, is_training: bool, has_news: bool) -> None:
        self.passes += is_training
        self.quiet_passes = 0 if has_news else self.quiet_passes + is_training

    def is_over(self) -> bool:
        is_late = self.passes >= MOST_PASSES or time.monotonic() - self.started >= MOST_SECONDS
        return is_late or self.quiet_passes >= QUIET_PASSES


def summarise(report: Report, report_path: str | None) -> str:
    ran = kernels_of(entry for entry in report.symbols if entry.kernel_calls)
    lines = textwrap.wrap(f"running {', '.join(ran)}", _WIDTH, subsequent_indent="    ")
    lines += [f"  {saved}" for saved in (describe_skipped(report.symbols), describe_shared(report.symbols)) if saved]
    costs = costs_of(report)
    for cost in costs[:MOST_COSTS]:
        lines += [f"  {cost.what}", f"    remedy: {cost.remedy}"]
    if costs:
        lines.append(f"  every reason is in {report_path}" if report_path else "  LIGER_REPORT=FILE lists every reason")
    return "\n".join(lines)
