"""The way back from a fused result: straight to the head, or through the logits if anyone wants their gradient."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.embedding import gradient_port
from ..kernels.function import differentiate
from .source import head_logits
from .steps import replay

# The graph nodes of the operations that a recipe accounts for.
_ACCOUNTED = re.compile(
    "(Alias|ToCopy|Clone|View|UnsafeView|ReshapeAlias|Select|Unbind|Split|SplitWithSizes|Transpose|T|Permute|Unsqueeze"
    r"|Squeeze|Index|IndexSelect|Mul|Div|Neg|LogSoftmax|Softmax|Slice|Tanh|Add|Sub|Exp)Backward\d"
)
# Distributed wrappers pass gradients through these unchanged, to learn when backward begins.
_PASSING = re.compile("(_DDPSink|RegisterPostBackwardFunction|(Pre|Post)BackwardFunction\\w*)Backward")


def leads_to(node: Any, head: Any, was_written: bool) -> bool:
    """Whether nothing between the head and this node could change the gradient, as a user's own Function might."""
    if node is head or node is None:
        return node is not None
    name, edges = node.name(), [edge for edge, _ in node.next_functions]
    if _PASSING.fullmatch(name):
        node.set_materialize_grads(False)  # or the gradient that the fused loss skips would be filled with zeros
        return any(leads_to(edge, head, was_written) for edge in edges)
    if was_written and name.endswith("CopySlices"):  # a write to a view
        return leads_to(edges[0], head, was_written)
    if not _ACCOUNTED.fullmatch(name):
        return False
    edges = edges[:1] if name.startswith(("Add", "Sub")) else [edge for edge in edges if edge is not None]
    return all(leads_to(edge, head, was_written) for edge in edges)


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, held: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


def with_value(logits: Tensor, value: Tensor) -> Tensor:
    """`value`, whose gradient goes to `logits`."""
    with torch.enable_grad():
        return _WithValue.apply(logits, [value])


class _Switch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Any, fused: Tensor, anchor: Tensor, *values: Tensor | None) -> Tensor:
        ctx.spec = spec
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchor, *values)
        return fused.clone()  # the caller may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        watchers, shape, step, writes, stock = ctx.spec
        unused = (None,) * (len(ctx.needs_input_grad) - 3)
        if grad is None or not (watchers.any or torch.is_grad_enabled()):
            return None, grad, None, *unused
        anchor, *values = ctx.saved_tensors
        with torch._C._DisableAutocast():
            with torch.no_grad():
                (logits,) = replay(lambda: head_logits(values, shape), [step], writes)
            return None, None, differentiate(stock, [logits + anchor], [True], [grad])[0], *unused


def through_switch(fused: Tensor, logits: Any, stock: Callable[[Tensor], Tensor]) -> Tensor:
    """`fused`, which equals `stock(logits)`. Which route its gradient takes is only known in backward."""
    if not fused.requires_grad:
        return fused
    source = logits.cell.source
    anchor = with_value(logits, gradient_port(torch.empty(0, dtype=logits.dtype, device=logits.device), logits.shape))
    spec = (source.watchers, source.shape, logits.cell.step, source.writes, stock)
    return _Switch.apply(spec, fused, anchor, *source.values)
