"""Every pattern. All that claim a class or function are asked about its calls, in this order."""

from .layer.pattern import LayerPattern
from .layer.shared_input import SharedInputPattern
from .layer.speculation import SpeculationPattern
from .patterns.activation import ActivationPattern
from .patterns.attention import AttentionPattern
from .patterns.attention_weights import WeightsRequestPattern
from .patterns.expert_lora import ExpertLoraPattern
from .patterns.experts import ExpertsPattern
from .patterns.head import HeadPattern
from .patterns.lora import LoraPattern
from .patterns.loss import LossPattern
from .patterns.mask import MaskPattern
from .patterns.mlp import MlpPattern
from .patterns.norm import NormPattern
from .patterns.packed_hybrid import BoundariesPattern, PackedMaskPattern
from .patterns.rope import RopePattern
from .patterns.scan import ScanPattern, WholeMixerPattern
from .patterns.scan_formulas import FORMULAS
from .replay.pattern import ReplayPattern
from .unpadding.backward import BackwardPattern
from .unpadding.pattern import UnpadPattern
from .unpadding.skipping import SkippingPattern

_LAYERS = LayerPattern()

PATTERNS = (
    # Replacements: the first that matches computes the call.
    AttentionPattern(),
    *map(ScanPattern, FORMULAS),
    WholeMixerPattern(),
    RopePattern(),
    ExpertsPattern(),
    LoraPattern(),
    ExpertLoraPattern(),
    ActivationPattern(),
    NormPattern(),
    MlpPattern(),
    SkippingPattern(),
    BackwardPattern(_LAYERS),
    ReplayPattern(_LAYERS),
    _LAYERS,
    # Wrappers: all that match run, the first outermost.
    WeightsRequestPattern(),
    HeadPattern(),
    UnpadPattern(_LAYERS),
    LossPattern(),
    BoundariesPattern(),
    PackedMaskPattern(),
    MaskPattern(),
    SpeculationPattern(),
    SharedInputPattern(),
)
