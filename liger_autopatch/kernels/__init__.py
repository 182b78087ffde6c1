"""Each kernel as a plain differentiable function. Where no kernel can run, the same formula runs in PyTorch."""

from .activations import activation, geglu, swiglu
from .experts import moe
from .losses import cross_entropy, fused_linear_cross_entropy
from .norms import NormVariant, layer_norm, rms_norm
from .projections import lora
from .rotary import RopeVariant, rope

__all__ = [
    "NormVariant",
    "RopeVariant",
    "activation",
    "cross_entropy",
    "fused_linear_cross_entropy",
    "geglu",
    "layer_norm",
    "lora",
    "moe",
    "rms_norm",
    "rope",
    "swiglu",
]
