"""Mixture of experts: `y[t] = sum_k weight[t, k] * down_e(act(gate_up_e(x[t])))`, where `e = index[t, k]`.

Token copies are sorted by expert on the device, and the routing weight is applied inside the activation, where rows are
narrowest. Saves the input, the routing and the gate and up projections; backward gathers and activates again.
An index past the last expert, as expert parallelism gives to another rank's experts, adds nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import activations
from .activations import ActivationVariant, Packing
from .arithmetic import load, store
from .function import Gradients, KernelFunction, differentiate
from .grouped_products import rows_by_rows, rows_by_weight
from .runtime import Count, Kernel, Pointer, Stride, Unsupported, as_rows, can_launch, ceil_div, power_of_two, tl


class ExpertsVariant(NamedTuple):
    activation: ActivationVariant = ActivationVariant("silu", Packing.GATE_FIRST)
    transposed: bool = False  # weights are (experts, in, out) rather than (experts, out, in)


def reference(
    variant: ExpertsVariant, index: Tensor, x: Tensor, routing: Tensor, gate_up: Tensor, down: Tensor,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    def apply(rows: Tensor, weight: Tensor, bias: Tensor | None, expert: int) -> Tensor:
        rows = rows.to(weight.dtype) @ (weight[expert] if variant.transposed else weight[expert].t())
        return rows if bias is None else rows + bias[expert]

    y = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in range(len(down)):
        token, slot = torch.where(index == expert)
        active = activations.reference(variant.activation, apply(x[token], gate_up, gate_up_bias, expert))
        y = y.index_add(0, token, (apply(active, down, down_bias, expert) * routing[token, slot, None]).to(y.dtype))
    return y.to(x.dtype)


@Kernel
def _sum_rows(
    X: Pointer, SOURCE: Pointer, END: Pointer, OUT: Pointer, x_stride: Stride, rows: Count, WIDTH: tl.constexpr,
    TERMS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for term in tl.static_range(TERMS):
        source = tl.load(SOURCE + row * TERMS + term, mask=row < rows, other=0)
        inside = mask
        if END is not None:
            inside &= source < tl.load(END)
        total += load(X + source * x_stride + column, inside)
    store(OUT + row * WIDTH + column, total, mask)


def _gather(x: Tensor, source: Tensor, dtype: torch.dtype, ends: Tensor | None = None) -> Tensor:
    """`x[source].sum(1)`, leaving out rows past the last group."""
    (rows, terms), width = source.shape, x.shape[1]
    out = x.new_empty((rows, width), dtype=dtype)
    x, stride = as_rows(x)
    block = min(power_of_two(width), 512)
    grid = (ceil_div(rows, 2048 // block) * ceil_div(width, block), 1)
    pointers = (x, source, None if ends is None else ends[-1:], out)
    _sum_rows(grid, pointers, (stride,), (rows,), (width, terms, 2048 // block, block), 4)
    return out


class _Order(NamedTuple):
    experts: Tensor  # of each sorted row
    token: Tensor  # of each sorted row, as a column
    place: Tensor  # the sorted row of each token and slot
    ends: Tensor
    routing: Tensor  # of each sorted row


def _sort(index: Tensor, routing: Tensor, count: int) -> _Order:
    flat = index.flatten()
    keys = torch.where(flat < 0, count, flat.clamp(max=count)).to(torch.int16 if count < 2**15 else torch.int32)
    experts, slots = keys.sort(stable=True)  # short keys halve the radix sort's passes
    ends = torch.searchsorted(
        experts, torch.arange(count, device=index.device, dtype=keys.dtype), right=True, out_int32=True
    )
    place = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=index.device))
    return _Order(experts, (slots // index.shape[1])[:, None], place.view(index.shape), ends, routing.flatten()[slots])


def _in_by_out(variant: ExpertsVariant, weight: Tensor) -> Tensor:
    return weight if variant.transposed else weight.mT


def _routing_matrix(index: Tensor, routing: Tensor, count: int) -> Tensor:
    """Each token's weight on each expert, in fp32."""
    chosen = index[..., None] == torch.arange(count, device=index.device)
    return (chosen * routing.float()[..., None]).sum(1)


class _Experts(KernelFunction):
    @staticmethod
    def forward(ctx: Any, spec: Any, x: Tensor, routing: Tensor, *weights: Any) -> Tensor:
        variant, index, dtype = spec
        gate_up, down, gate_up_bias, down_bias = weights
        order = _sort(index, routing, len(down))
        cast = (gate_up.to(dtype), down.to(dtype))
        hidden = rows_by_weight(_gather(x, order.token, dtype), _in_by_out(variant, cast[0]), order.ends)
        if gate_up_bias is not None:
            hidden += gate_up_bias.index_select(0, order.experts.clamp(max=len(down) - 1).int())
        active = activations.forward(variant.activation, hidden, None, dtype, order.routing)
        rows = rows_by_weight(active, _in_by_out(variant, cast[1]), order.ends)
        y = _gather(rows, order.place, x.dtype if down_bias is None else torch.float32, order.ends)
        if down_bias is not None:
            y = torch.addmm(y, _routing_matrix(index, routing, len(down)), down_bias.float(), out=y).to(x.dtype)
        KernelFunction.keep(ctx, variant, index, x, routing, *weights, hidden, *cast, *order)
        return y

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        index, x, routing, _, _, _, down_bias, hidden, gate_up, down = saved[:10]
        order, dtype, count = _Order(*saved[10:]), hidden.dtype, len(down)
        found: list[Any] = [None] * 6

        def weight_gradient(inputs: Tensor, grad: Tensor) -> Tensor:
            return rows_by_rows(inputs, grad, order.ends) if spec.transposed else rows_by_rows(grad, inputs, order.ends)

        grad_rows = _gather(grads[0], order.token, dtype)
        active = rows_by_weight(grad_rows, _in_by_out(spec, down).mT, order.ends)
        grad_hidden, _, grad_routing = activations.backward(
            spec.activation, hidden, None, active, needed[3], order.routing
        )
        if needed[3]:
            found[3] = weight_gradient(active, grad_rows)
        del grad_rows, active
        if needed[0]:
            rows = rows_by_weight(grad_hidden, _in_by_out(spec, gate_up).mT, order.ends)
            found[0] = _gather(rows, order.place, x.dtype, order.ends)
            del rows
        if needed[2]:
            found[2] = weight_gradient(_gather(x, order.token, dtype), grad_hidden)
        if needed[4]:
            found[4] = rows_by_rows(grad_hidden, grad_hidden.new_ones((len(grad_hidden), 8)), order.ends)[..., 0]
        if needed[5]:
            found[5] = _routing_matrix(index, routing, count).t() @ grads[0].float()
        if needed[1] and grad_routing is not None:
            grad_routing = grad_routing[order.place]
            if down_bias is not None:
                grad_routing += (grads[0].float() @ down_bias.float().t()).gather(1, index.clamp(0, count - 1).long())
            found[1] = torch.where(order.place < order.ends[-1], grad_routing, 0)
        return found

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        return differentiate(functools.partial(reference, spec, saved[0]), saved[1:7], needed, grads)


def require_fit(variant: ExpertsVariant, x: Tensor, gate_up: Tensor, down: Tensor) -> None:
    if gate_up.ndim == down.ndim == 3:
        count, inner, width = _in_by_out(variant, down).shape
        expected = (count, width, inner * (1 + variant.activation.is_packed))
        if width == x.shape[1] and _in_by_out(variant, gate_up).shape == expected:
            return
    raise Unsupported(f"weights {tuple(gate_up.shape)} and {tuple(down.shape)} do not fit tokens {tuple(x.shape)}")


def run(
    variant: ExpertsVariant, index: Tensor, dtype: torch.dtype, x: Tensor, routing: Tensor, *weights: Any
) -> Tensor:
    """The kernels, with products in `dtype`, for launchable tensors and at least one token."""
    return _Experts.run((variant, index, dtype), x, routing, *weights)


def moe(
    hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, gate_up: Tensor, down: Tensor,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None, variant: ExpertsVariant | None = None,
) -> Tensor:  # fmt: skip
    """SwiGLU experts; `gate_up` is (experts, 2 * inner, width) and `down` is (experts, width, inner)."""
    variant = variant or ExpertsVariant()
    if hidden.ndim != 2 or top_k_index.shape != top_k_weights.shape or top_k_index.shape[:-1] != hidden.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (hidden, top_k_index, top_k_weights))
        raise ValueError(f"hidden, index and weights are {shapes}; they must be (tokens, width) and twice (tokens, k)")
    try:
        require_fit(variant, hidden, gate_up, down)
    except Unsupported as error:
        raise ValueError(str(error)) from None
    tensors = (hidden, top_k_weights, gate_up, down, gate_up_bias, down_bias)
    if can_launch(*tensors) and top_k_index.numel() and top_k_index.device == hidden.device:
        return run(variant, top_k_index, gate_up.dtype, *tensors)
    return reference(variant, top_k_index, *tensors)
