"""Every pattern. All that claim a class or function are asked about its calls, in this order."""

from .batch.segments.pattern import SegmentsPattern
from .batch.sharing.pattern import PrefixPattern
from .batch.unpadding.backward import BackwardPattern
from .batch.unpadding.dropout import FlatDropoutPattern
from .batch.unpadding.pattern import UnpadPattern
from .batch.unpadding.skipping import SkippingPattern
from .graphs.decoding.lengths import HiddenMaskPattern
from .graphs.decoding.model_pattern import ModelDecodePattern
from .graphs.decoding.pattern import DecodePattern
from .graphs.pattern import ReplayPattern
from .layer.pattern import LayerPattern
from .layer.shared_input import SharedInputPattern
from .ops.activation.pattern import ActivationPattern
from .ops.attention.flash_mask_pattern import FlashMaskPattern
from .ops.attention.flash_pattern import FlashPattern
from .ops.attention.inline_pattern import InlineAttentionPattern
from .ops.attention.mask_pattern import MaskPattern
from .ops.attention.pattern import AttentionPattern
from .ops.attention.weights import WeightsRequestPattern
from .ops.linear.lora_pattern import LoraPattern
from .ops.loss.head.pattern import HeadPattern
from .ops.loss.pattern import LossPattern
from .ops.mlp.pattern import MlpPattern
from .ops.moe.lora_pattern import ExpertLoraPattern
from .ops.moe.pattern import ExpertsPattern
from .ops.norm.pattern import NormPattern
from .ops.rope.pattern import RopePattern
from .ops.scan.formulas import FORMULAS
from .ops.scan.packed_hybrid import BoundariesPattern, PackedMaskPattern
from .ops.scan.pattern import ScanPattern, WholeMixerPattern
from .ops.vision.indexing import MaskIndexingPattern
from .ops.vision.patches import PatchEmbeddingPattern
from .ops.vision.positions import PositionsPattern

_LAYERS, _ATTENTION = LayerPattern(), AttentionPattern()

PATTERNS = (
    # Replacements: the first that matches computes the call.
    _ATTENTION,
    FlashPattern(),
    *map(ScanPattern, FORMULAS),
    WholeMixerPattern(),
    RopePattern(),
    ExpertsPattern(),
    LoraPattern(),
    ExpertLoraPattern(),
    ActivationPattern(),
    NormPattern(),
    MlpPattern(),
    PatchEmbeddingPattern(),
    PositionsPattern(),
    MaskIndexingPattern(),
    DecodePattern(_LAYERS, _ATTENTION),
    SegmentsPattern(_LAYERS),
    SkippingPattern(),
    BackwardPattern(_LAYERS),
    ReplayPattern(_LAYERS),
    _LAYERS,
    # Wrappers: all that match run, the first outermost.
    ModelDecodePattern(),
    HiddenMaskPattern(),
    WeightsRequestPattern(),
    HeadPattern(),
    UnpadPattern(_LAYERS),
    PrefixPattern(_LAYERS),
    LossPattern(),
    BoundariesPattern(),
    PackedMaskPattern(),
    MaskPattern(),
    FlashMaskPattern(),
    FlatDropoutPattern(),
    SharedInputPattern(),
    InlineAttentionPattern(),
)
