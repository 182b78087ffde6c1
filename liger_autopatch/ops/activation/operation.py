"""Activations, alone or gated: `y = act(clamp(gate)) * (clamp(up) + up_offset)`.

`gate`, `up` and `y` are (..., width); a packed variant has both inputs in `gate`, (..., 2 * width). Saves its inputs.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.runtime import can_launch
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import may_launch_directly, or_reference
from liger_autopatch.core.validation.samples import Sampler
from . import kernels
from .functions import FUNCTIONS
from .kernels import ActivationVariant, GatePacking


class Spec(NamedTuple):
    variant: ActivationVariant
    dtype: torch.dtype  # the output's dtype


class Inputs(NamedTuple, Generic[T]):
    gate: T
    up: T | None


class Saved(NamedTuple):
    inputs: Inputs[Tensor]


def unpack(packing: GatePacking, both: Tensor) -> tuple[Tensor, Tensor]:
    if packing is GatePacking.INTERLEAVED:
        return both[..., ::2], both[..., 1::2]
    first, second = both.chunk(2, dim=-1)
    return (first, second) if packing is GatePacking.GATE_FIRST else (second, first)


def reference(variant: ActivationVariant, gate: Tensor, up: Tensor | None = None) -> Tensor:
    if variant.is_packed:
        gate, up = unpack(variant.packing, gate)
    if variant.gate_limit is not None:
        gate = gate.clamp(max=variant.gate_limit)
    if variant.function == "silu" and variant.slope != 1:
        y = gate * torch.sigmoid(variant.slope * gate)
    else:
        y = FUNCTIONS[variant.function].reference(gate)
    if up is None:
        return y
    if variant.up_limit is not None:
        up = up.clamp(-variant.up_limit, variant.up_limit)
    return y * (up + variant.up_offset if variant.up_offset else up)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Tensor, Saved]:
    return kernels.forward(spec.variant, inputs.gate, inputs.up, spec.dtype), Saved(inputs)


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    found = kernels.backward(spec.variant, saved.inputs.gate, saved.inputs.up, grad)
    return Inputs(found.gate, found.up)


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs]:
    return spec, Inputs(*[samples.rows(x, -4, 4) for x in inputs])


_operation = Operation(
    "Activation", forward, backward, lambda spec, inputs: reference(spec.variant, *inputs), sampler=Sampler(_describe)
)


def run(variant: ActivationVariant, gate: Tensor, up: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Runs the kernel. The caller has checked that it can read the tensors, and that they have one shape."""
    if may_launch_directly():
        return kernels.forward(variant, gate, up, dtype)
    return _operation(Spec(variant, dtype), Inputs(gate, up))


@or_reference
def _kernel_or_reference(variant: ActivationVariant, gate: Tensor, up: Tensor | None) -> Tensor:
    if not can_launch(gate, up) or gate.ndim == 0 or (up is not None and up.shape != gate.shape):
        return reference(variant, gate, up)
    return run(variant, gate, up, gate.dtype if up is None else torch.promote_types(gate.dtype, up.dtype))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return _kernel_or_reference(ActivationVariant("silu"), gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """`gelu(gate, approximate) * up`."""
    if approximate not in ("tanh", "none"):
        raise ValueError(f"approximate is {approximate!r}; use 'tanh' or 'none'")
    return _kernel_or_reference(ActivationVariant("gelu_tanh" if approximate == "tanh" else "gelu"), gate, up)


def activation(x: Tensor, name: str) -> Tensor:
    """Applies the activation `name`, such as "gelu_tanh" or "relu2". The error for an unknown name lists them all."""
    if name not in FUNCTIONS:
        raise ValueError(f"unknown activation {name!r}; use one of {', '.join(FUNCTIONS)}")
    return _kernel_or_reference(ActivationVariant(name, GatePacking.UNGATED), x, None)
