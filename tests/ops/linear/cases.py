import torch.nn.functional as F

from liger_autopatch import kernels
from liger_autopatch.ops.activation import operation as activation_op
from liger_autopatch.ops.activation.kernels import ActivationVariant
from liger_autopatch.ops.linear import operation as projections
from liger_autopatch.ops.linear.operation import Projection
from liger_autopatch.ops.mlp import gated_projection as gated_op
from tests.ops.accuracy import Case
from tests.ops.activation import cases as activations
from tests.ops.tensors import normal

ROWS, WIDTH, OUT, RANK, SCALE = (3, 11), 96, 80, 16, 1.5
NODE = "ProjectionsBackward"


def layer_inputs(dtype, adapter_dtype=None, has_bias=False, width=WIDTH, out=OUT, rank=RANK):
    """A layer's tensors. It has an adapter only if the adapter's dtype is given."""
    layer = {"weight": normal(out, width, dtype=dtype, deviation=0.1)}
    if has_bias:
        layer["bias"] = normal(out, dtype=dtype)
    if adapter_dtype:
        layer["lora_a"] = normal(rank, width, dtype=adapter_dtype, deviation=0.1)
        layer["lora_b"] = normal(out, rank, dtype=adapter_dtype, deviation=0.1)
    return layer


def stock_adapter(base, x, lora_a, lora_b):
    return (base + F.linear(F.linear(x.to(lora_a.dtype), lora_a), lora_b) * SCALE).to(base.dtype)


def stock_layer(x, weight, bias=None, lora_a=None, lora_b=None):
    base = F.linear(x, weight, bias)
    return base if lora_a is None else stock_adapter(base, x, lora_a, lora_b)


def exact_layer(x, **layer):
    return projections.reference(x, Projection(**layer).layer, SCALE)


def lora(dtype, rows=ROWS, width=WIDTH, adapter_dtype=None, **sizes):
    adapter_dtype = adapter_dtype or dtype

    def ours(x, **layer):
        return kernels.lora(x, scale=SCALE, **layer)

    def inputs():
        return {"x": normal(*rows, width, dtype=dtype)} | layer_inputs(dtype, adapter_dtype, width=width, **sizes)

    if adapter_dtype == dtype:
        return Case(inputs, ours, stock_layer, exact_layer, node=NODE)
    return Case(inputs, ours, stock_layer, exact_layer, ["_low_rank_gemm"], ["_low_rank_gemm"])


def gated_projection(dtype, rows=ROWS, width=activations.WIDTH, variant=None, **options):
    variant = variant or ActivationVariant()
    return Case(
        lambda: activations.gating_inputs(variant, dtype, rows, width) | layer_inputs(dtype, width=width, **options),
        lambda gate, up=None, **layer: gated_op.run(variant, gate, up, Projection(**layer, scale=SCALE)),
        lambda gate, up=None, **layer: stock_layer(activations.stock_gating(variant, gate, up), **layer),
        lambda gate, up=None, **layer: exact_layer(activation_op.reference(variant, gate, up), **layer),
        **activations.LAUNCHES,
    )
