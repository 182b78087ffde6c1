"""Makes deferred logits, as a node of the autograd graph with the gradients that the head would have."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import joined
from liger_autopatch.core.autograd.records import Gradient, Need, map_record, need_of, with_leaves
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.runtime import Declined, matmul_dtype
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.ops.embedding.operation import gradient_sink
from liger_autopatch.ops.loss.launchers import Dense, Head, Operands, Term, by_row
from .held import Held
from .source import HeadNode, LogitsSource, LogitsState, Storage
from .tensor import DeferredLogits


def require_support() -> None:
    if reason := _torch.lacks(_torch.Feature.DEFERRED_LOGITS) or _torch.lacks(_torch.Feature.LOSSES):
        raise Declined(reason)


def _head_gradients(grad: Tensor, held: Held, needs: Head[Need]) -> Head[Gradient]:
    """What stock's linear layer computes in backward. `grad` is (rows, vocabulary)."""
    head = held.operands()
    assert isinstance(head, Head)
    if torch.is_grad_enabled():  # The script passed `create_graph=True`.
        pairs = zip(leaves_of(head), held.in_graph, strict=True)
        head = with_leaves(head, [None if value is None else joined(value, target) for value, target in pairs])
    terms = [
        Term(grad @ term.weight if need.hidden else None, grad.t() @ term.hidden if need.weight else None)
        for term, need in zip(head.terms, needs.terms, strict=True)
    ]
    return Head(grad.sum(0) if needs.bias else None, tuple(terms))


class _Head(torch.autograd.Function):
    """Returns the logits, and a gradient sink for each operand. A fused loss sends its gradients to the sinks, so
    they reach the operands only after the hooks that sharding has put on the logits have run."""

    @staticmethod
    def forward(
        ctx: Any, given: tuple[LogitsSource, Operands[Need]], *targets: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        source, ctx.needs = given
        ctx.set_materialize_grads(False)
        ctx.held = source.hold(targets) if source.has_head else None
        like = by_row(source.operands)
        layout = torch.empty(source.shape, dtype=like.dtype, device="meta")
        head = HeadNode()
        head.held = None if ctx.held is None else weakref.ref(ctx.held)
        state = LogitsState({source: head}, source.root, Storage(layout.nbytes))
        logits = DeferredLogits.of(state, layout, like.device)
        return logits, *[gradient_sink(x) if x is not None and x.requires_grad else None for x in targets]

    @staticmethod
    def backward(ctx: Any, grad: Gradient, *fused: Gradient) -> tuple[Gradient, ...]:
        held: Held | None = ctx.held
        if grad is not None:
            rows = grad.reshape(-1, grad.shape[-1])
            with _torch.disable_autocast():
                dense = [rows] if held is None else leaves_of(_head_gradients(rows, held, ctx.needs))
            fused = tuple(a if b is None else b + a for a, b in zip(dense, fused, strict=True))
        if held is not None:
            held.release()
        return None, *fused


def _defer(source: LogitsSource, targets: Operands[Tensor]) -> Tensor:
    """`targets` are the tensors in the autograd graph that get the operands' gradients."""
    logits, *sinks = _Head.apply((source, map_record(need_of, targets)), *leaves_of(targets))
    if torch.is_grad_enabled():
        logits.state.head.sinks, logits.state.head.node = with_leaves(targets, sinks), logits.grad_fn
        source.trains = logits.requires_grad
    return logits


def defer_head(
    health: Health, head: Head[Tensor], weight_sink: Tensor | None = None, is_one_of_many: bool = False
) -> tuple[Tensor, LogitsSource]:
    """The head's logits, deferred. Hidden states are (..., width). The first weight's gradient may go to a sink.

    Every operand but that weight is small, and is copied: stock would not mind if the script changed it later.
    `is_one_of_many` says that a head has been called before in the same forward pass.
    """
    x, weight = head.terms[0]
    dtype = matmul_dtype(x)

    def own(tensor: Tensor) -> Tensor:
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    terms = [Term(own(term.hidden).view(-1, term.hidden.shape[-1]), term.weight) for term in head.terms]
    first, *others = terms
    first_value = Term(first.hidden.detach(), weight.detach().to(dtype))
    values = (first_value, *[Term(term.hidden.detach(), own(term.weight.detach())) for term in others])
    operands = Head(None if head.bias is None else own(head.bias.detach()), values)
    source = LogitsSource(health, operands, torch.Size((*x.shape[:-1], weight.shape[0])), weight.dtype == dtype)
    source.is_one_of_many = is_one_of_many
    source.share_weight()
    first = first if weight_sink is None else first._replace(weight=weight_sink)
    return _defer(source, Head(head.bias, (first, *others))), source


def defer_dense(health: Health, logits: Tensor) -> Tensor:
    """Real logits, deferred so that what loss code does to them before its cross entropy costs nothing."""
    rows = logits.view(-1, logits.shape[-1])
    return _defer(LogitsSource(health, Dense(rows.detach()), logits.shape), Dense(rows))
