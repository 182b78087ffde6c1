"""Ranks what a job loses by its stock calls, so that the summary can name the causes that matter."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from .records import Entry, Report, Tally
from .remedies import NOTHING_TO_DO, UNKNOWN

LOSSES = ("fused_linear_cross_entropy", "fused_logprobs", "distillation")
# These order the kernels by what a typical job gains from each. They are ranks, and not measurements of this job.
WEIGHTS = {
    **dict.fromkeys(("delta_rule", "ssm_scan"), 80),
    **dict.fromkeys(("moe", "decode"), 50),
    **dict.fromkeys(("unpad", "replay"), 40),
    **dict.fromkeys(("attention", "shared_prefix", *LOSSES), 30),
    "lora": 20,
    **dict.fromkeys(("swiglu", "geglu", "cross_entropy", "causal_conv", "trainer"), 10),
    **dict.fromkeys(("rms_norm", "layer_norm", "rope", "activation"), 5),
}
OTHER_WEIGHT = 1  # The fusions' parts keep their own kernels.
LEAST_COST = 2.5  # A cause below this is left to the report.
_LEFT_TO_ANOTHER = "left alone: "  # Another package's kernel runs there.
_NO_PLAN = re.compile(r"^its? (\w+ )?has no plan: ")


class Cost(NamedTuple):
    size: float
    what: str
    remedy: str


class _Loss(NamedTuple):
    """What one reason costs one entry."""

    size: float
    entry: Entry
    tally: Tally


def _losses(report: Report) -> Iterator[_Loss]:
    calls = collections.Counter[str]()
    for entry in report.symbols:
        calls[entry.kernel] += entry.kernel_calls + entry.stock_calls
    for entry in report.symbols:
        if report.full_logits and entry.kernel in LOSSES:
            continue  # The script's line says more than these reasons do.
        is_out_of_reach = not entry.kernel_calls + entry.stock_calls  # Compiled code, for one, is never counted.
        for tally in entry.by_reason:
            share = 1.0 if is_out_of_reach else min(tally.calls / calls[entry.kernel], 1.0)
            if share and tally.remedy not in NOTHING_TO_DO and not tally.reason.startswith(_LEFT_TO_ANOTHER):
                yield _Loss(WEIGHTS.get(entry.kernel, OTHER_WEIGHT) * share, entry, tally)


def _cost_of(losses: list[_Loss], ran: set[str]) -> Cost:
    """Describes losses that have one cause by the largest of them."""
    losses = sorted(losses, key=lambda loss: -loss.size)
    kernels = dict.fromkeys(loss.entry.kernel for loss in losses)
    names = ", ".join(f"{kernel} (in part)" if kernel in ran else kernel for kernel in kernels)
    _, entry, tally = losses[0]
    reason = _NO_PLAN.sub("in a layer, ", tally.reason)
    return Cost(sum(loss.size for loss in losses), f"{entry.name} misses {names}: {reason}", tally.remedy)


def costs_of(report: Report) -> list[Cost]:
    """The causes that a user can act on, the most costly first. Reasons that share a remedy are one cause."""
    causes: dict[str, list[_Loss]] = collections.defaultdict(list)
    for loss in _losses(report):
        remedy = loss.tally.remedy
        causes[_NO_PLAN.sub("", loss.tally.reason) if remedy == UNKNOWN else remedy].append(loss)
    ran = {entry.kernel for entry in report.symbols if entry.kernel_calls}
    costs = [_cost_of(losses, ran) for losses in causes.values()]
    if report.full_logits:  # Even one build sets the job's peak memory.
        built = max(report.full_logits, key=lambda built: built.builds)
        costs.append(Cost(WEIGHTS[LOSSES[0]], f"the full logits were built for {built.cause}", built.advice))
    return sorted((cost for cost in costs if cost.size >= LEAST_COST), reverse=True)
