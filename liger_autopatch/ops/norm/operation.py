"""RMSNorm and LayerNorm: `y = (x - mean) / sqrt(mean((x - mean)^2) + eps) * (weight + offset) + bias`.

RMSNorm takes the mean to be zero. A gate multiplies `x` first or `y` last. `x`, `gate` and `y` are (..., width), and
the parameters (width,). Saves `x`, the weight and the gate, and recomputes the statistics.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core import recompute
from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T, map_record
from liger_autopatch.core.runtime import Unsupported, can_launch
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import may_launch_directly, or_reference
from liger_autopatch.core.validation.samples import Sampler
from liger_autopatch.ops.activation import operation as activation_op
from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking
from . import launchers
from .launchers import WIDEST_BLOCK, Norm, NormVariant


class Inputs(NamedTuple, Generic[T]):
    x: T
    weight: T | None = None
    bias: T | None = None
    gate: T | None = None


class Copies(NamedTuple):
    """The inputs to save as copies. Stock saves only a cast or a function of them, so the user may modify them."""

    x: bool = False
    weight: bool = False
    gate: bool = False


NO_COPIES = Copies()


class Spec(NamedTuple):
    norm: Norm
    copies: Copies = NO_COPIES


class Saved(NamedTuple):
    inputs: Inputs[Tensor]  # The bias is not saved.


def reference(
    norm: Norm, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, gate: Tensor | None = None
) -> Tensor:
    variant = norm.variant
    wide = torch.promote_types(x.dtype, torch.float32)
    y = x.to(wide)
    if gate is not None:
        gate = activation_op.reference(
            ActivationVariant(str(variant.gate_function), GatePacking.UNGATED), gate.to(wide)
        )
        y = y * gate if variant.gate_first else y
    y = y.unflatten(-1, (variant.groups, x.shape[-1] // variant.groups))
    if variant.centered:
        y = y - y.mean(-1, keepdim=True)
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + norm.eps)).flatten(-2)
    if variant.round_first:
        y = y.to(x.dtype)
    if weight is not None:
        y = y * (weight.to(wide) + variant.weight_offset if variant.weight_offset else weight)
    if bias is not None:
        y = y + bias
    if gate is not None and not variant.gate_first:
        y = y * gate
    return y.to(norm.dtype)


def copied_if(is_copied: bool, tensor: Tensor | None) -> Tensor | None:
    return tensor.clone() if is_copied and tensor is not None else tensor


def zero_bias(x: Tensor, need: Need) -> Tensor | None:
    """Stands in for a bias that was not saved: no gradient depends on its value."""
    return x.new_zeros(x.shape[-1], dtype=need) if need else None


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Tensor, Saved]:
    x, weight, bias, gate = inputs
    copies = spec.copies if any(needs) else NO_COPIES
    found = launchers.forward(spec.norm, x, weight, bias, gate, None, None, copies.x, copies.weight)
    kept_x = x if found.input_copy is None else found.input_copy
    kept_weight = found.weight_copy if copies.weight else weight
    return found.y, Saved(Inputs(kept_x, kept_weight, None, copied_if(copies.gate, gate)))


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    x, weight, _, gate = saved.inputs
    found = launchers.backward(spec.norm, x, weight, gate, grad, needs.weight, needs.bias)
    return Inputs(found.x, found.weight, found.bias, found.gate)


def _restore(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Tensor]:
    return saved.inputs._replace(bias=zero_bias(saved.inputs.x, needs.bias))


def describe(spec: object, inputs: tuple) -> tuple[object, tuple]:
    return spec, map_record(samples.rows, inputs)


_operation = Operation(
    "Norm", forward, backward, lambda spec, inputs: reference(spec.norm, *inputs), _restore, sampler=Sampler(describe)
)


def require_fit(norm: Norm, x: Tensor, other: Tensor | None) -> None:
    """`other` is a gate or a residual branch."""
    if x.shape[-1] == 0:
        raise Unsupported("the rows are empty")
    if other is not None and other.shape != x.shape:
        raise Unsupported(f"shapes {tuple(x.shape)} and {tuple(other.shape)} differ")
    if other is not None and x.shape[-1] > WIDEST_BLOCK * norm.variant.groups:
        raise Unsupported(f"a gate or residual is fused only for rows of up to {WIDEST_BLOCK} values")


def _order_in_memory(x: Tensor) -> list[int] | None:
    """The leading axes sorted by decreasing stride, or None if they need no permutation."""
    if x.stride(-1) != 1 or 0 in x.stride():
        return None
    order = sorted(range(x.ndim - 1), key=x.stride, reverse=True)
    return None if order == sorted(order) else order


def run(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None = None, gate: Tensor | None = None,
    copies: Copies = NO_COPIES, keeps_layout: bool = True,
) -> Tensor:  # fmt: skip
    """Runs the kernel on tensors that it can read. With `keeps_layout`, the leading axes keep their order in memory."""
    require_fit(norm, x, gate)
    order = _order_in_memory(x) if keeps_layout and gate is None and not x.is_contiguous() else None
    if torch.is_grad_enabled():
        order = recompute.decide(_order_in_memory, order)
    elif order is None and may_launch_directly():
        return launchers.forward(norm, x, weight, bias, gate).y
    if order is None:
        return _operation(Spec(norm, copies), Inputs(x, weight, bias, gate))
    y = _operation(Spec(norm, copies), Inputs(x.permute(*order, -1), weight, bias))
    return y.permute(*map(order.index, range(len(order))), -1)


@or_reference
def _kernel_or_reference(norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if norm.variant.gate_function is not None:
        raise ValueError("a gated variant needs a gate, which this function does not take")
    if x.ndim == 0 or x.shape[-1] % norm.variant.groups:
        raise ValueError(f"x has shape {tuple(x.shape)}; its last dimension must hold {norm.variant.groups} group(s)")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; x's last dimension needs ({x.shape[-1]},)")
    usable = can_launch(x, weight, bias) and x.shape[-1] > 0
    return run(norm, x, weight, bias) if usable else reference(norm, x, weight, bias)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, variant: NormVariant | None = None) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` over the last dimension."""
    variant = variant or NormVariant()
    dtype = torch.promote_types(x.dtype, weight.dtype) if variant.round_first and weight is not None else x.dtype
    return _kernel_or_reference(Norm(variant, float(eps), dtype), x, weight, None)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`F.layer_norm` over the last dimension, in the dtype of `x`."""
    variant = NormVariant(round_first=False, centered=True)
    return _kernel_or_reference(Norm(variant, float(eps), x.dtype), x, weight, bias)
