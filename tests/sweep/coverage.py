"""Adds the outcomes up, and judges them."""

from dataclasses import dataclass

from tests.sweep.outcome import (
    BATCHES,
    CRASHED,
    DECODE,
    DECODED,
    DENSE,
    DIFFERS,
    FUSED_LOSS,
    IMAGES,
    LAYER_PLANS,
    MASKED_ATTENTION,
    NO_STOCK,
    PLANS_IN_SEQ2SEQ,
    PLANS_WITH_IMAGES,
    REPLAY,
    REPLAYED,
    SEQ2SEQ,
    SHARED_PREFIXES,
    SKIPPED_IN_SEQ2SEQ,
    SKIPPED_PADDING,
    SKIPPED_WITH_IMAGES,
    UNCOMPUTED_IN_SEQ2SEQ,
    UNCOMPUTED_PADDING,
    UNCOMPUTED_WITH_IMAGES,
)

REQUIRED_PERCENT = {
    FUSED_LOSS: 95,
    LAYER_PLANS: 90,
    "RMSNorm classes": 90,
    "gated MLPs": 90,
    "rope functions": 90,
    "experts classes": 0,
    "scans and convolutions": 80,
    MASKED_ATTENTION: 0,
    SKIPPED_PADDING: 80,
    UNCOMPUTED_PADDING: 0,
    SHARED_PREFIXES: 0,
    REPLAYED: 0,
    DECODED: 80,
    SKIPPED_WITH_IMAGES: 70,
    UNCOMPUTED_WITH_IMAGES: 0,
    PLANS_WITH_IMAGES: 0,
    SKIPPED_IN_SEQ2SEQ: 70,
    UNCOMPUTED_IN_SEQ2SEQ: 0,
    PLANS_IN_SEQ2SEQ: 0,
}
KINDS = {
    BATCHES: (MASKED_ATTENTION, SKIPPED_PADDING, UNCOMPUTED_PADDING, SHARED_PREFIXES),
    REPLAY: (REPLAYED,),
    DECODE: (DECODED,),
    IMAGES: (SKIPPED_WITH_IMAGES, UNCOMPUTED_WITH_IMAGES, PLANS_WITH_IMAGES),
    SEQ2SEQ: (SKIPPED_IN_SEQ2SEQ, UNCOMPUTED_IN_SEQ2SEQ, PLANS_IN_SEQ2SEQ),
}
_NOT_DENSE = [kind for kinds in KINDS.values() for kind in kinds]
KINDS[DENSE] = tuple(kind for kind in REQUIRED_PERCENT if kind not in _NOT_DENSE)
COUNTED_BY_TYPE = (FUSED_LOSS, LAYER_PLANS, *_NOT_DENSE)
# Coverage is counted over the types that run stock, so it must not rise by losing types.
REQUIRED_PERCENT_RUNNING = 85
REQUIRED_PERCENT_RUNNING_IN = {IMAGES: 60, SEQ2SEQ: 75}  # Many of these need inputs or packages of their own.


@dataclass
class Coverage:
    kind: str
    total: int
    misses: dict[str, str]

    @property
    def covered(self):
        return self.total - len(self.misses)

    @property
    def percent(self):
        return 100 * self.covered / self.total if self.total else 100.0

    def __str__(self):
        return f"{self.covered} of {self.total} ({self.percent:.1f}%)"


def coverages(outcomes, check=DENSE):
    """Some kinds count once a type. Otherwise a symbol counts once, and is a miss if it is one in any model."""
    for kind in KINDS[check]:
        found = [
            (outcome.model_type if kind in COUNTED_BY_TYPE else _label(symbol), reason)
            for outcome in outcomes
            for symbol, reason in outcome.misses.items()
            if symbol.kind == kind
        ]
        yield Coverage(kind, len(dict(found)), dict(sorted((name, reason) for name, reason in found if reason)))


def _label(symbol):
    return f"{symbol.module.rpartition('.')[2].removeprefix('modeling_')}.{symbol.name}"


def failures(outcomes, complete, check=DENSE):
    """Why the sweep fails, if it does. Percentages mean something only over the `complete` list of types."""
    found = [f"{outcome.model_type} {outcome.status}" for outcome in outcomes if outcome.status in (DIFFERS, CRASHED)]
    not_running = [outcome.model_type for outcome in outcomes if outcome.status == NO_STOCK]
    if not complete:
        return found + [f"{model_type} {NO_STOCK}" for model_type in not_running]
    required = REQUIRED_PERCENT_RUNNING_IN.get(check, REQUIRED_PERCENT_RUNNING)
    if 100 * (1 - len(not_running) / len(outcomes)) < required:
        found.append(f"under {required}% of the types run stock")
    short = [total for total in coverages(outcomes, check) if total.percent < REQUIRED_PERCENT[total.kind]]
    return found + [f"{coverage.kind}: {coverage}, under {REQUIRED_PERCENT[coverage.kind]}%" for coverage in short]
