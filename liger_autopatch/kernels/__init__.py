"""Each kernel as a plain differentiable function. Where no kernel can run, the same formula runs in PyTorch."""

from liger_autopatch.ops.activation.operation import activation, geglu, swiglu
from liger_autopatch.ops.linear.operation import lora
from liger_autopatch.ops.loss.cross_entropy import cross_entropy, fused_linear_cross_entropy
from liger_autopatch.ops.loss.divergence import fused_linear_jsd, fused_linear_kl_div
from liger_autopatch.ops.moe.operation import moe
from liger_autopatch.ops.norm.launchers import NormVariant
from liger_autopatch.ops.norm.operation import layer_norm, rms_norm
from liger_autopatch.ops.rope.kernels import RopeVariant
from liger_autopatch.ops.rope.operation import rope
from liger_autopatch.ops.scan.chunked.operation import delta_rule, ssm_scan
from liger_autopatch.ops.scan.convolution import causal_conv
from liger_autopatch.ops.scan.selective import selective_scan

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
