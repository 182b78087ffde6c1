"""One file a pattern, each answering "is this that formula, and with which parameters?"."""

from .activation import ActivationRecogniser
from .attention import AttentionRecogniser
from .experts import ExpertsRecogniser
from .lora import LoraRecogniser
from .loss import LossRecogniser
from .mlp import MlpRecogniser
from .model import ModelRecogniser
from .norm import NormRecogniser
from .residual import ResidualRecogniser
from .rope import RopeRecogniser

# The first to claim a class or function decides about it.
RECOGNISERS = (
    ModelRecogniser(),
    LossRecogniser(),
    RopeRecogniser(),
    ExpertsRecogniser(),
    LoraRecogniser(),
    ActivationRecogniser(),
    NormRecogniser(),
    ResidualRecogniser(),
    MlpRecogniser(),
    AttentionRecogniser(),
)
