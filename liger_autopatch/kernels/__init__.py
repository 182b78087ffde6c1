"""Each kernel as a plain differentiable function. Where no kernel can run, the same formula runs in PyTorch.

The functions are defined in `ops`. This package's own modules hold the Triton code and its launchers.
"""

from ..ops.activations import activation, geglu, swiglu
from ..ops.chunked_scan import delta_rule, ssm_scan
from ..ops.convolution import causal_conv
from ..ops.cross_entropy import cross_entropy, fused_linear_cross_entropy
from ..ops.divergence import fused_linear_jsd, fused_linear_kl_div
from ..ops.experts import moe
from ..ops.norms import layer_norm, rms_norm
from ..ops.projections import lora
from ..ops.rotary import rope
from ..ops.selective_scan import selective_scan
from . import activations, experts, losses, norms, projections, rotary
from .norms import NormVariant
from .rotary import RopeVariant

__all__ = [
    "NormVariant",
    "RopeVariant",
    "activation",
    "causal_conv",
    "cross_entropy",
    "delta_rule",
    "fused_linear_cross_entropy",
    "fused_linear_jsd",
    "fused_linear_kl_div",
    "geglu",
    "layer_norm",
    "lora",
    "moe",
    "rms_norm",
    "rope",
    "selective_scan",
    "ssm_scan",
    "swiglu",
]

# A model that was pickled whole with release 0.1 names these functions by the modules that defined them there.
vars(activations).update(activation=activation, geglu=geglu, swiglu=swiglu)
vars(experts).update(moe=moe)
vars(losses).update(cross_entropy=cross_entropy, fused_linear_cross_entropy=fused_linear_cross_entropy)
vars(norms).update(layer_norm=layer_norm, rms_norm=rms_norm)
vars(projections).update(lora=lora)
vars(rotary).update(rope=rope)
