"""What the sweep learns about one model type."""

from dataclasses import dataclass, field

from tests.sweep.census import Symbol

SAME, DIFFERS, CRASHED, NO_STOCK = "same", "differs", "crashed", "does not run stock"
FUSED_LOSS, LAYER_PLANS = "fused loss", "layer plans"
MASKED_ATTENTION, SKIPPED_PADDING = "masked attention", "skipped padding"
UNCOMPUTED_PADDING = "padding never computed under Trainer"
SHARED_PREFIXES = "shared prefixes"
REPLAYED = "replayed layers"
DECODED = "decoding from graphs"
SKIPPED_WITH_IMAGES = "skipped padding, with images"
UNCOMPUTED_WITH_IMAGES = "padding never computed under Trainer, with images"
PLANS_WITH_IMAGES = "layer plans, the tower's included"
SKIPPED_IN_SEQ2SEQ = "skipped padding, in sequence-to-sequence types"
UNCOMPUTED_IN_SEQ2SEQ = "padding never computed under Trainer, in sequence-to-sequence types"
PLANS_IN_SEQ2SEQ = "layer plans, the decoder's included"
# One step with no mask; training on padded and packed batches; training with `replay` forced on; generation; training
# the image-text types on padded batches with images; training the sequence-to-sequence types on padded batches.
CHECKS = DENSE, BATCHES, REPLAY, DECODE, IMAGES, SEQ2SEQ = "dense", "batches", "replay", "decode", "images", "seq2seq"


@dataclass
class Outcome:
    model_type: str
    status: str
    detail: str = ""
    kernels: set[str] = field(default_factory=set)
    # Each symbol that stock calls, with why it had no kernel, or None if it had one.
    misses: dict[Symbol, str | None] = field(default_factory=dict)
