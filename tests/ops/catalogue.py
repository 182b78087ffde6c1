"""One case for each operation, as `build(dtype, rows=(batch, length))`. Its first input has a row for each token."""

import pytest

from tests.ops.activation import cases as activations
from tests.ops.attention import cases as attention
from tests.ops.linear import cases as projections
from tests.ops.loss import cases as losses
from tests.ops.mlp import cases as mlp
from tests.ops.moe import cases as experts
from tests.ops.norm import cases as norms
from tests.ops.rope import cases as rotary
from tests.ops.scan import cases as scans
from tests.ops.tensors import FP16, FP32


def lora(dtype, **sizes):
    """The adapters are fp32, as PEFT makes them, except over fp16, where such adapters are left to stock."""
    return projections.lora(dtype, adapter_dtype=FP16 if dtype == FP16 else FP32, **sizes)


PUBLIC = {
    "rms_norm": norms.rms_norm,
    "layer_norm": norms.layer_norm,
    "rope": rotary.rope,
    "swiglu": activations.gated,
    "activation": activations.ungated,
    "cross_entropy": losses.cross_entropy,
    "fused_linear_cross_entropy": losses.fused_loss,
    "lora": lora,
    "moe": experts.moe,
    "delta_rule": scans.delta_rule,
    "ssm_scan": scans.ssm_scan,
    "selective_scan": scans.selective_scan,
    "causal_conv": scans.causal_conv,
}
# These have no fallback of their own: their callers check the tensors first.
INTERNAL = {
    "gated_norm": norms.gated_norm,
    "residual_norm": norms.residual_norm,
    "norm_rope": rotary.norm_rope,
    "gated_projection": projections.gated_projection,
    "mlp": mlp.whole_mlp,
    "attention": attention.with_sinks,
}
OPERATIONS = PUBLIC | INTERNAL


def each_of(operations, but=()):
    return pytest.mark.parametrize(
        "build", [pytest.param(operations[name], id=name) for name in operations if name not in but]
    )


each_operation = each_of(OPERATIONS)
