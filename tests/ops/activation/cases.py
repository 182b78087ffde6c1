import functools

import torch
import torch.nn.functional as F

from liger_autopatch import kernels
from liger_autopatch.ops.activation import operation as activations
from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking
from tests.ops.accuracy import Case
from tests.ops.tensors import normal

ROWS, WIDTH = (3, 11), 176
LAUNCHES = {"forward": ["_activation"], "backward": ["_activation"]}

STOCK = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
}
GATED = {
    "silu": kernels.swiglu,
    "gelu_tanh": kernels.geglu,
    "gelu": functools.partial(kernels.geglu, approximate="none"),
}
CLAMPED = ActivationVariant("silu", GatePacking.INTERLEAVED, slope=1.702, gate_limit=1.5, up_limit=1.25, up_offset=1.0)


def stock_gating(variant, gate, up=None):
    if variant.packing is GatePacking.GATE_FIRST:
        gate, up = gate.chunk(2, dim=-1)
    elif variant.packing is GatePacking.UP_FIRST:
        up, gate = gate.chunk(2, dim=-1)
    elif variant.packing is GatePacking.INTERLEAVED:
        gate, up = gate[..., ::2], gate[..., 1::2]
    if variant.gate_limit is not None:
        gate = gate.clamp(max=variant.gate_limit)
    if variant.up_limit is not None:
        up = up.clamp(-variant.up_limit, variant.up_limit)
    y = STOCK[variant.function](gate) if variant.slope == 1 else gate * torch.sigmoid(gate * variant.slope)
    return y if up is None else (up + variant.up_offset) * y


def gating_inputs(variant, dtype, rows, width):
    names = ["gate", "up"] if variant.packing is GatePacking.SEPARATE else ["gate"]
    return {name: normal(*rows, width * (1 + variant.is_packed), dtype=dtype, deviation=2) for name in names}


def of_variant(dtype, variant, rows=ROWS, width=WIDTH):
    return Case(
        lambda: gating_inputs(variant, dtype, rows, width),
        lambda gate, up=None: activations.run(variant, gate, up, dtype),
        functools.partial(stock_gating, variant),
        functools.partial(activations.reference, variant),
        **LAUNCHES,
    )


def gated(dtype, rows=ROWS, width=WIDTH, function="silu"):
    return of_variant(dtype, ActivationVariant(function), rows, width).but(ours=GATED[function])


def ungated(dtype, rows=ROWS, width=WIDTH, function="gelu_tanh"):
    case = of_variant(dtype, ActivationVariant(function, GatePacking.UNGATED), rows, width)
    return case.but(ours=lambda gate: kernels.activation(gate, function))
