"""Makes deferred logits, as a node of the autograd graph with the gradients that the head would have."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.embedding import gradient_port
from ..kernels.runtime import matmul_dtype
from ..reporting import Entry
from .recipe import Recipe
from .source import Buffer, Cell, Graph, Loan, Source
from .steps import Step
from .tensor import DeferredLogits


def _dense_gradients(grad: Tensor, values: Any, targets: Any, needed: Any) -> list[Any]:
    grad = grad.reshape(-1, grad.shape[-1])
    if len(values) == 1:
        return [grad]
    if torch.is_grad_enabled():  # `create_graph`: the values, joined to the graph
        values = [v if t is None else v + (t - t.detach()).to(v.dtype) for v, t in zip(values, targets, strict=True)]
    found = [grad.sum(0) if needed[0] else None]
    for index in range(1, len(values), 2):
        found.append(grad @ values[index + 1] if needed[index] else None)
        found.append(grad.t() @ values[index] if needed[index + 1] else None)
    return found


class _Head(torch.autograd.Function):
    """Besides the logits it returns a port for each operand. A fused loss sends its gradients to those, and they wait
    here until whatever sharding has hooked on the logits has run."""

    @staticmethod
    def forward(ctx: Any, source: Source, *targets: Tensor | None) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*source.values, *targets)
        layout = torch.empty(source.shape, dtype=source.values[-1].dtype, device="meta")
        recipe = Recipe(axis=layout.ndim - 1, width=layout.shape[-1])
        logits = DeferredLogits(
            Cell(source, Step(), recipe, Buffer(layout.nbytes), Graph()), layout, source.values[-1].device
        )
        needed = zip(targets, ctx.needs_input_grad[1:], strict=True)
        return logits, *[gradient_port(target) if need and target is not None else None for target, need in needed]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *fused: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return None, *fused
        saved = ctx.saved_tensors
        with torch._C._DisableAutocast():
            dense = _dense_gradients(grad, saved[: len(fused)], saved[len(fused) :], ctx.needs_input_grad[1:])
        return None, *[a if b is None else b + a for a, b in zip(dense, fused, strict=True)]


def _defer(source: Source, targets: Any) -> Tensor:
    logits, *ports = _Head.apply(source, *targets)
    if torch.is_grad_enabled():
        logits.cell.graph.ports, logits.cell.graph.node = tuple(ports), logits.grad_fn
    return logits


def defer_head(entry: Entry, operands: tuple[Any, ...], weight_port: Tensor | None) -> tuple[Tensor, Source]:
    """`bias + x @ weight.T + ...`, deferred. The first weight's gradient goes to `weight_port`, if there is one."""
    x, dtype = operands[1], matmul_dtype(operands[1])
    targets = [t.reshape(-1, t.shape[-1]).to(dtype) if index % 2 else t for index, t in enumerate(operands)]
    values = tuple(None if target is None else target.detach().to(dtype) for target in targets)
    # Without gradients, a frozen head may be a teacher's, updated unseen. So may one whose adapter is merged.
    is_frozen = torch.is_grad_enabled() and x.requires_grad and not operands[2].requires_grad and len(operands) == 3
    own = [index for index, operand in enumerate(operands) if operand is not None and operand.dtype == dtype]
    loans = [Loan(index, is_frozen and index == 2) for index in own]
    source = Source(entry, values, loans, torch.Size((*x.shape[:-1], operands[2].shape[0])))
    if weight_port is not None:
        targets[2] = weight_port
    return _defer(source, targets), source


def defer_dense(entry: Entry, logits: Tensor) -> Tensor:
    """Real logits, deferred so that what loss code does to them before its cross entropy costs nothing."""
    rows = logits.view(-1, logits.shape[-1])
    return _defer(Source(entry, (rows.detach(),), [], logits.shape), (rows,))
