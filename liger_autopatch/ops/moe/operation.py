"""Mixture of experts: `y[t] = sum_k routing[t, k] * down_e(act(gate_up_e(x[t])))`, where `e = index[t, k]`.

`x` and `y` are (tokens, width); `index` and `routing` are (tokens, k). An index past the last expert, as expert
parallelism gives to another rank's experts, adds nothing.

Token copies are sorted by expert on the GPU, and the routing weight is applied inside the activation, where rows are
narrowest. Saves the gate and up projections and, as stock does, the expert weights and copies of the other inputs.
Backward repeats the gather and the activation. A LoRA adapter adds `(rows @ first) @ second` to each expert's matmul.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.runtime import Declined, Unsupported, can_launch
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import or_reference
from liger_autopatch.core.validation.samples import Sampler
from liger_autopatch.ops.activation import kernels as activation_kernels
from liger_autopatch.ops.activation import operation as activation_op
from liger_autopatch.ops.norm.operation import copied_if
from .grouped_matmul import require_suitable, rows_by_rows, rows_by_weight
from .kernels import ExpertsVariant, Order, gather, sort


class Spec(NamedTuple):
    variant: ExpertsVariant
    dtype: torch.dtype  # the matmul dtype
    # This aliases a transposed `down` as forward read it. Stock computes the routing's gradient from the experts' saved
    # outputs, so replacing the parameter's `.data` before backward changes every gradient except that one.
    down_as_read: Tensor | None
    # This undoes any adapter merge since forward. It takes 0 for `gate_up` or 1 for `down`, and the saved tensor.
    unmerged: Callable[[int, Tensor], Tensor] | None


class Adapter(NamedTuple, Generic[T]):
    first: T | None = None  # (experts, in, rank)
    second: T | None = None  # (experts, rank, out), times the scale


NO_ADAPTER: Adapter = Adapter()


class Inputs(NamedTuple, Generic[T]):
    index: T  # type: ignore[assignment]
    x: T
    routing: T
    gate_up: T  # (experts, 2 * inner, width), or transposed
    down: T  # (experts, width, inner), or transposed
    gate_up_bias: T | None = None  # (experts, 2 * inner)
    down_bias: T | None = None  # (experts, width)
    gate_up_adapter: Adapter[T] = NO_ADAPTER
    down_adapter: Adapter[T] = NO_ADAPTER


class Saved(NamedTuple):
    inputs: Inputs[Tensor]
    hidden: Tensor  # the gate and up projections of the sorted rows
    order: Order
    gate_up_low_rank: Tensor | None  # rows @ first
    down_low_rank: Tensor | None


def reference(
    variant: ExpertsVariant, index: Tensor, x: Tensor, routing: Tensor, gate_up: Tensor, down: Tensor,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None, gate_up_adapter: Adapter[Tensor] = NO_ADAPTER,
    down_adapter: Adapter[Tensor] = NO_ADAPTER,
) -> Tensor:  # fmt: skip
    def apply(rows: Tensor, weight: Tensor, bias: Tensor | None, adapter: Adapter[Tensor], expert: int) -> Tensor:
        rows = rows.to(weight.dtype)
        found = rows @ (weight[expert] if variant.transposed else weight[expert].t())
        if adapter.first is not None and adapter.second is not None:
            found = found + rows @ adapter.first[expert] @ adapter.second[expert]
        return found if bias is None else found + bias[expert]

    y = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in range(len(down)):
        token, slot = torch.where(index == expert)
        hidden = apply(x[token], gate_up, gate_up_bias, gate_up_adapter, expert)
        rows = apply(activation_op.reference(variant.activation, hidden), down, down_bias, down_adapter, expert)
        y = y.index_add(0, token, (rows * routing[token, slot, None]).to(y.dtype))
    return y.to(x.dtype)


def _in_by_out(variant: ExpertsVariant, weight: Tensor) -> Tensor:
    return weight if variant.transposed else weight.mT


def _routing_matrix(index: Tensor, routing: Tensor, count: int) -> Tensor:
    """Each token's weight on each expert, in fp32."""
    chosen = index[..., None] == torch.arange(count, device=index.device)
    return (chosen * routing.float()[..., None]).sum(1)


def _matmul(rows: Tensor, weight: Tensor, adapter: Adapter[Tensor], ends: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the grouped matmul with its adapter's output added, and `rows @ first` if there is an adapter."""
    found = rows_by_weight(rows, weight, ends)
    if adapter.first is None or adapter.second is None:
        return found, None
    low_rank = rows_by_weight(rows, adapter.first, ends)
    return rows_by_weight(low_rank, adapter.second, ends, onto=found), low_rank


def _transposed(adapter: Adapter[Tensor]) -> Adapter[Tensor]:
    """The transposed adapter, which maps the gradient of the output to that of the input."""
    return adapter if adapter.first is None or adapter.second is None else Adapter(adapter.second.mT, adapter.first.mT)


def _adapter_gradients(
    needs: Adapter[Need], rows: Tensor | None, low_rank: Tensor | None, grad: Tensor, grad_low_rank: Tensor | None,
    ends: Tensor,
) -> Adapter[Gradient]:  # fmt: skip
    grad_first = grad_second = None
    if needs.first and rows is not None and grad_low_rank is not None:
        grad_first = rows_by_rows(rows, grad_low_rank, ends)
    if needs.second and low_rank is not None:
        grad_second = rows_by_rows(low_rank, grad, ends)
    return Adapter(grad_first, grad_second)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Tensor, Saved]:
    (variant, dtype, _, unmerged), (index, x, routing, gate_up, down, gate_up_bias, down_bias, *adapters) = spec, inputs
    # In these cases stock saves transposed views or merged copies, which replacing `.data` does not affect.
    if not variant.transposed or unmerged is not None:
        gate_up, down = gate_up.detach(), down.detach()
    order = sort(index, routing, len(down))
    hidden, gate_up_low_rank = _matmul(
        gather(x, order.token, dtype), _in_by_out(variant, gate_up), inputs.gate_up_adapter, order.ends
    )
    if gate_up_bias is not None:
        hidden += gate_up_bias.index_select(0, order.experts.clamp(max=len(down) - 1).int())
    active = activation_kernels.forward(variant.activation, hidden, None, dtype, order.routing)
    rows, down_low_rank = _matmul(active, _in_by_out(variant, down), inputs.down_adapter, order.ends)
    y = gather(rows, order.place, x.dtype if down_bias is None else torch.float32, order.ends)
    if down_bias is not None:
        y = torch.addmm(y, _routing_matrix(index, routing, len(down)), down_bias.float(), out=y).to(x.dtype)
    if any(leaves_of(needs)):
        biases = copied_if(True, gate_up_bias), copied_if(True, down_bias)
        inputs = Inputs(index.clone(), x.clone(), routing.clone(), gate_up, down, *biases, *adapters)
    return y, Saved(inputs, hidden, order, gate_up_low_rank, down_low_rank)


def _restore(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Tensor]:
    inputs = saved.inputs
    if spec.unmerged is None:
        return inputs
    return inputs._replace(gate_up=spec.unmerged(0, inputs.gate_up), down=spec.unmerged(1, inputs.down))


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    (variant, dtype, down_as_read, _), (_, hidden, order, gate_up_low_rank, down_low_rank) = spec, saved
    inputs = _restore(spec, saved, grad, needs)
    count = len(inputs.down)
    grad_x = grad_routing = grad_gate_up = grad_down = grad_gate_up_bias = grad_down_bias = None

    def weight_gradient(read: Tensor, written: Tensor) -> Tensor:
        left, right = (read, written) if variant.transposed else (written, read)
        return rows_by_rows(left, right, order.ends)

    grad_rows = gather(grad, order.token, dtype)
    # `active` starts as the activation's gradient. The kernel then overwrites it with the activation itself.
    active, grad_low_rank = _matmul(
        grad_rows, _in_by_out(variant, inputs.down).mT, _transposed(inputs.down_adapter), order.ends
    )
    reads_active = bool(needs.down or needs.down_adapter.first)
    found = activation_kernels.backward(variant.activation, hidden, None, active, reads_active, order.routing)
    if needs.routing and down_as_read is not None and not down_as_read.is_set_to(inputs.down):
        rows = rows_by_weight(grad_rows, down_as_read.mT, order.ends)
        as_read = activation_kernels.backward(variant.activation, hidden, None, rows, False, order.routing)
        found = found._replace(row_scale=as_read.row_scale)
    assert found.gate is not None and found.row_scale is not None
    if needs.down:
        grad_down = weight_gradient(active, grad_rows)
    down_adapter = _adapter_gradients(needs.down_adapter, active, down_low_rank, grad_rows, grad_low_rank, order.ends)
    del grad_rows, active
    transposed, grad_low_rank = _transposed(inputs.gate_up_adapter), None
    if needs.x:
        rows, grad_low_rank = _matmul(found.gate, _in_by_out(variant, inputs.gate_up).mT, transposed, order.ends)
        grad_x = gather(rows, order.place, needs.x, order.ends)
        del rows
    elif transposed.first is not None:
        grad_low_rank = rows_by_weight(found.gate, transposed.first, order.ends)
    read = gather(inputs.x, order.token, dtype) if needs.gate_up or needs.gate_up_adapter.first else None
    if needs.gate_up and read is not None:
        grad_gate_up = weight_gradient(read, found.gate)
    gate_up_adapter = _adapter_gradients(
        needs.gate_up_adapter, read, gate_up_low_rank, found.gate, grad_low_rank, order.ends
    )
    del read
    if needs.gate_up_bias:
        grad_gate_up_bias = rows_by_rows(found.gate, hidden.new_ones((len(hidden), 8)), order.ends)[..., 0]
    if needs.down_bias:
        grad_down_bias = _routing_matrix(inputs.index, inputs.routing, count).t() @ grad.float()
    if needs.routing:
        grad_routing = found.row_scale[order.place]
        if inputs.down_bias is not None:
            by_expert = grad.float() @ inputs.down_bias.float().t()
            grad_routing += by_expert.gather(1, inputs.index.clamp(0, count - 1).long())
        grad_routing = torch.where(order.place < order.ends[-1], grad_routing, 0)
    grad_weights = grad_gate_up, grad_down, grad_gate_up_bias, grad_down_bias
    return Inputs(None, grad_x, grad_routing, *grad_weights, gate_up_adapter, down_adapter)


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs]:
    """The tokens go to three experts, so that each gets several tiles of rows."""
    index, x, routing, gate_up, down, gate_up_bias, down_bias, *adapters = inputs
    tokens = samples.rows(index, 0, min(len(down), 3)), samples.rows(x), samples.rows(routing, 0, 1)
    summed_dim = -2 if spec.variant.transposed else -1
    weights = samples.weight(gate_up, summed_dim), samples.weight(down, summed_dim)
    biases = samples.like(gate_up_bias), samples.like(down_bias)
    low_rank = [Adapter(*[samples.weight(each, -2) for each in adapter]) for adapter in adapters]
    return spec._replace(down_as_read=None, unmerged=None), Inputs(*tokens, *weights, *biases, *low_rank)


_operation = Operation(
    "Experts", forward, backward, lambda spec, inputs: reference(spec.variant, *inputs), _restore,
    sampler=Sampler(_describe),
)  # fmt: skip


def require_fit(variant: ExpertsVariant, x: Tensor, gate_up: Tensor, down: Tensor) -> None:
    if gate_up.ndim == down.ndim == 3:
        count, inner, width = _in_by_out(variant, down).shape
        expected = (count, width, inner * (1 + variant.activation.is_packed))
        if width == x.shape[1] and _in_by_out(variant, gate_up).shape == expected:
            return
    raise Unsupported(f"weights {tuple(gate_up.shape)} and {tuple(down.shape)} do not fit tokens {tuple(x.shape)}")


def run(
    variant: ExpertsVariant, inputs: Inputs[Tensor], may_hold_weights: bool = False,
    unmerged: Callable[[int, Tensor], Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """Runs the kernels in the weights' dtype. The tensors must be readable by them, and hold at least one token."""
    holds_down = may_hold_weights and variant.transposed and _torch.saved_tensors_hooks(True) is None
    spec = Spec(variant, inputs.gate_up.dtype, inputs.down.detach() if holds_down else None, unmerged)
    return _operation(spec, inputs)


@or_reference
def moe(
    hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, gate_up: Tensor, down: Tensor,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None, variant: ExpertsVariant | None = None,
) -> Tensor:  # fmt: skip
    """SwiGLU experts; `gate_up` is (experts, 2 * inner, width) and `down` is (experts, width, inner)."""
    variant = variant or ExpertsVariant()
    if hidden.ndim != 2 or top_k_index.shape != top_k_weights.shape or top_k_index.shape[:-1] != hidden.shape[:1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (hidden, top_k_index, top_k_weights))
        raise ValueError(
            f"hidden, index and weights are {shapes}; they must be (tokens, width), (tokens, k) and (tokens, k)"
        )
    try:
        require_fit(variant, hidden, gate_up, down)
    except Unsupported as error:
        raise ValueError(str(error)) from None
    tensors = (hidden, top_k_weights, gate_up, down, gate_up_bias, down_bias)
    if can_launch(*tensors) and top_k_index.numel() and top_k_index.device == hidden.device:
        with contextlib.suppress(Declined):
            require_suitable(hidden.device)
            return run(variant, Inputs(top_k_index, *tensors))
    return reference(variant, top_k_index, *tensors)
