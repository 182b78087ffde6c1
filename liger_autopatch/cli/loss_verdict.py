"""Whether two runs' losses agree within rounding."""

from __future__ import annotations

import math
from typing import NamedTuple

from .step_recorder import Record

# The tolerances are relative to stock's largest loss so far, since a loss near zero keeps the noise of earlier steps.
HALF_PRECISION, FULL_PRECISION = 1e-2, 1e-3
NEAR_ZERO = 1e-2  # A loss such as GRPO's is a sum of larger terms that cancel, and has their rounding error.


class Verdict(NamedTuple):
    text: str
    differs: bool = False


def judge(stock: Record, patched: Record) -> Verdict:
    pairs = enumerate(zip(stock.losses, patched.losses, strict=False), start=1)
    seen = [(step, theirs, ours) for step, (theirs, ours) in pairs if theirs is not None and ours is not None]
    if not seen:
        why = "the script did not call backward() on a scalar" if stock.losses else "the stock run took no step"
        return Verdict(f"No verdict on the losses: {why}.")
    allowed, scale, worst = HALF_PRECISION if stock.has_half_precision else FULL_PRECISION, 0.0, 0.0
    limit = f"rounding {'below fp32' if stock.has_half_precision else 'in fp32'} explains up to {allowed:.1%}"
    for step, theirs, ours in seen:
        if not math.isfinite(theirs) and not math.isfinite(ours):
            return Verdict(f"No verdict on the losses: both runs' are not finite at step {step}.")
        scale = max(scale, abs(theirs)) if math.isfinite(theirs) else scale
        share = abs(ours - theirs) / max(scale, NEAR_ZERO)
        if not share <= allowed:
            amount = f"by {share:.2%}, where {limit}" if math.isfinite(share) else "as one is not finite"
            return Verdict(f"The losses DIFFER at step {step}, {amount}. {_what_next(patched)}", True)
        worst = max(worst, share)
    if scale < NEAR_ZERO:
        return Verdict("No verdict on the losses: they are too near zero to show a fault. Use --verify 3.")
    return Verdict(f"The losses agree within rounding: they are at most {worst:.4%} apart, and {limit}.")


def _what_next(patched: Record) -> str:
    if any(entry.get("skipped_tokens") for entry in patched.entries):
        return "Skipping padding draws other dropout masks: if the job has dropout, compare with -k all,-unpad."
    return "Check each kernel with --verify 3, and that two stock runs agree with each other."
