"""RMSNorm and LayerNorm: `y = (x - mean) / sqrt(mean((x - mean)^2) + eps) * (weight + offset) + bias`.

RMSNorm takes the mean to be zero. A gate multiplies `x` first or `y` last. The residual form normalises `x + branch`
and also returns that sum, so that backward adds the residual stream's gradient in the same pass.
Saves its input (the sum, in the residual form) and recomputes the statistics.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import activations
from .function import Gradients, KernelFunction, differentiate
from .norm_kernels import norm_backward, norm_forward
from .partial_sums import add_up
from .runtime import Unsupported, as_rows, can_launch, ceil_div, describe_device, empty_rows, power_of_two

WIDEST_BLOCK = 16384


@dataclass(frozen=True)
class NormVariant:
    """The default is Llama's formula: normalise in fp32, round to the input's dtype, then apply the weight."""

    round_first: bool = True
    weight_offset: float = 0.0
    centered: bool = False
    groups: int = 1
    gate_function: str | None = None
    gate_first: bool = False


class Norm(NamedTuple):
    variant: NormVariant
    eps: float
    dtype: torch.dtype  # of the result


def reference(
    norm: Norm, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, gate: Tensor | None = None
) -> Tensor:
    variant = norm.variant
    wide = torch.promote_types(x.dtype, torch.float32)
    y = x.to(wide)
    if gate is not None:
        gating = activations.ActivationVariant(str(variant.gate_function), activations.Packing.UNGATED)
        gate = activations.reference(gating, gate.to(wide))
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


@functools.cache
def forward_tiling(width: int) -> tuple[int, int, int]:
    """Rows and columns a program, and its warps."""
    block = min(power_of_two(width), WIDEST_BLOCK)
    rows = max(2048 // block, 1)
    return (
        rows,
        block,
        max(rows * block // 1024, 4),
    )  # 1.02 to 1.10 x the memory floor on an H100, at widths 128 to 8192


@functools.cache
def backward_tiling(width: int, bytes_read: int, device: torch.device) -> tuple[int, int, int, int, int]:
    """The same, the most programs, and the pipeline's depth. `bytes_read` is for each value, over all inputs.

    On Hopper, loading two tiles ahead takes this from 1.3-1.6 x the memory floor to 1.1-1.3 x.
    """
    block = min(power_of_two(width), WIDEST_BLOCK)
    rows, card = max(4096 // block, 1), describe_device(device)
    warps, resident = (max(block // 1024, 8), 1) if block > 4096 else (4, 3) if 4 * width <= 3 * block else (8, 2)
    has_room = width <= block and 2 * rows * block * bytes_read + 16384 <= card.shared_bytes
    return rows, block, warps, card.processors * resident, 3 if has_room else 1


def _formula(variant: NormVariant) -> tuple[Any, ...]:
    return variant.centered, variant.weight_offset, variant.gate_function, variant.gate_first


def forward(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None = None, gate: Tensor | None = None,
    branch: Tensor | None = None, copy_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Any, Any]:  # fmt: skip
    """The result, `x + branch` if there is a branch, and the result again in `copy_dtype` if that is given."""
    variant, shape = norm.variant, x.shape
    width = shape[-1] // variant.groups
    rows = x.numel() // shape[-1]
    y = empty_rows(x, norm.dtype)
    total = None if branch is None else empty_rows(x, torch.promote_types(x.dtype, branch.dtype))
    copy = None if copy_dtype is None else empty_rows(x, copy_dtype)
    (x, x_stride), (branch, branch_stride), (gate, gate_stride) = as_rows(x), as_rows(branch), as_rows(gate)
    tile_rows, block, warps = forward_tiling(width)
    norm_forward(
        (ceil_div(rows, tile_rows), variant.groups * ceil_div(width, block)),
        (x, branch, gate, as_rows(weight)[0], as_rows(bias)[0], y, total, copy),
        (x_stride, branch_stride, gate_stride),
        (rows, norm.eps),
        (width, variant.groups, tile_rows, block, *_formula(variant), variant.round_first),
        warps,
    )
    return y, total, copy


def _backward(
    norm: Norm, saved: Any, needed: Sequence[bool], grad_y: Tensor,
    grad_sum: Tensor | None = None, copy_dtype: torch.dtype | None = None,
) -> Gradients:  # fmt: skip
    """Gradients of x, weight, bias and gate, then x's again in `copy_dtype`."""
    x, weight, bias, gate = saved
    variant, shape = norm.variant, x.shape
    width = shape[-1] // variant.groups
    rows = x.numel() // shape[-1]
    bytes_read = sum([tensor.element_size() for tensor in (x, gate, grad_y, grad_sum) if tensor is not None])
    tile_rows, block, warps, most, stages = backward_tiling(width, bytes_read, x.device)
    programs = min(ceil_div(rows, tile_rows), most)
    grad_x = empty_rows(x)
    copy = None if copy_dtype is None else empty_rows(x, copy_dtype)
    grad_gate = None if gate is None else empty_rows(gate)
    partial = [x.new_empty((programs, shape[-1]), dtype=torch.float32) if need else None for need in needed[1:3]]
    (x, x_stride), (gate, gate_stride) = as_rows(x), as_rows(gate)
    (grad_y, grad_y_stride), (grad_sum, grad_sum_stride) = as_rows(grad_y), as_rows(grad_sum)
    norm_backward(
        (programs, variant.groups * ceil_div(width, block)),
        (x, gate, as_rows(weight)[0], grad_y, grad_sum, grad_x, copy, grad_gate, *partial),
        (x_stride, gate_stride, grad_y_stride, grad_sum_stride),
        (rows, norm.eps),
        (width, variant.groups, tile_rows, block, *_formula(variant), stages),
        warps,
    )
    return grad_x, add_up(partial[0], weight), add_up(partial[1], bias), grad_gate, copy


class _Norm(KernelFunction):
    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor, *others: Tensor | None) -> Tensor:
        y = forward(norm, x, *others)[0]  # type: ignore[arg-type]
        KernelFunction.keep(ctx, norm, x, *others)
        return y

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        return _backward(spec, saved, needed, grads[0])[:4]

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        return differentiate(functools.partial(reference, spec), saved, needed, grads)


class _UnwrittenNorm(_Norm):
    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor, *others: Tensor | None) -> Tensor:
        KernelFunction.keep(ctx, norm, x, *others)
        return torch.empty_like(x, dtype=norm.dtype)


class _ResidualNorm(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, spec: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, branch: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        norm, copy_dtype = spec
        y, total, copy = forward(norm, x, weight, bias, None, branch, copy_dtype)
        total = x if total is None else total
        narrower = None if branch is None or branch.dtype == total.dtype else branch.dtype
        KernelFunction.keep(ctx, (norm, narrower), total, weight, bias, None)
        return y, total, copy

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        grad_y, grad_sum, grad_copy = grads
        if grad_copy is not None:
            grad_y = grad_copy if grad_y is None else grad_y + grad_copy
        if grad_y is None:
            return grad_sum, None, None, grad_sum if needed[3] else None
        grad_x, grad_weight, grad_bias, _, copy = _backward(spec[0], saved, needed, grad_y, grad_sum, spec[1])
        return grad_x, grad_weight, grad_bias, (grad_x if copy is None else copy) if needed[3] else None

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        def outputs(total: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, ...]:
            y = reference(spec[0], total, weight, bias)
            return y, total, y

        found = differentiate(outputs, saved[:3], (True, *needed[1:3]), grads)
        return (*found, found[0] if needed[3] else None)


def _require_fit(norm: Norm, x: Tensor, other: Tensor | None) -> None:
    if x.shape[-1] == 0:
        raise Unsupported("the rows are empty")
    if other is not None and other.shape != x.shape:
        raise Unsupported(f"shapes {tuple(x.shape)} and {tuple(other.shape)} differ")
    if other is not None and x.shape[-1] > WIDEST_BLOCK * norm.variant.groups:
        raise Unsupported(f"a gate or residual is fused only for rows of up to {WIDEST_BLOCK} values")


def run(norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    """The kernel, for launchable tensors. Like stock's pointwise operations, it keeps the input's order in memory."""
    _require_fit(norm, x, gate)
    if x.ndim > 2 and gate is None and not x.is_contiguous() and x.stride(-1) == 1 and 0 not in x.stride():
        leading = range(x.ndim - 1)
        order = sorted(leading, key=x.stride, reverse=True)
        if order != list(leading):
            return run(norm, x.permute(*order, -1), weight, bias).permute(*map(order.index, leading), -1)
    if not torch.is_grad_enabled():
        return forward(norm, x, weight, bias, gate)[0]
    return _Norm.run(norm, x, weight, bias, gate)


def run_unwritten(norm: Norm, x: Tensor, weight: Tensor) -> Tensor:
    """The result's memory and place in the autograd graph. Whoever reads it must first copy `forward`'s into it."""
    return _UnwrittenNorm.run(norm, x, weight, None, None)


def run_residual(
    norm: Norm, x: Tensor, branch: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    copy_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """The norm of `x + branch`, that sum (an alias of `x` if there is no branch), and the norm in `copy_dtype`."""
    _require_fit(norm, x, branch)
    return _ResidualNorm.run((norm, copy_dtype), x, weight, bias, branch)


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
