"""Routes a fused result's gradient straight to the head, or through the real logits if their gradient is wanted."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.autograd.adapter import SECOND_BACKWARD, differentiate
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.runtime import Declined
from liger_autopatch.integrations.sharding import only_passes_gradients
from liger_autopatch.ops.embedding.operation import gradient_sink
from . import building
from .held import Held
from .operand import with_value
from .recorded import RecordedLogits
from .source import LogitsSource, Watchers, head_logits
from .steps import LogitsStep, run_steps

INDIRECT = "a backward hook or a custom autograd function stands between the head and the loss"
# These are the autograd nodes of the operations that `rules.py` summarises.
_ACCOUNTED = re.compile(
    "(Alias|ToCopy|Clone|View|UnsafeView|ReshapeAlias|Select|Unbind|Split|SplitWithSizes|Transpose|T|Permute|Unsqueeze"
    r"|Squeeze|Index|IndexSelect|Mul|Div|Neg|LogSoftmax|Softmax|Slice|Tanh|Add|Sub|Exp)Backward\d"
)


def leads_to(node: Node | None, head: Node | None, was_written: bool) -> bool:
    """Whether nothing between the head and this node could change the gradient, as a user's own Function might."""
    if node is head or node is None:
        return node is not None
    name, edges = node.name(), [edge for edge, _ in node.next_functions]
    if only_passes_gradients(name):
        # Otherwise the gradient that the fused loss skips would be filled with zeros.
        node.set_materialize_grads(False)  # type: ignore[attr-defined]
        return any(leads_to(edge, head, was_written) for edge in edges)
    if was_written and name.endswith("CopySlices"):  # This node records a write to a view.
        return leads_to(edges[0], head, was_written)
    if not _ACCOUNTED.fullmatch(name):
        return False
    edges = edges[:1] if name.startswith(("Add", "Sub")) else [edge for edge in edges if edge is not None]
    return all(leads_to(edge, head, was_written) for edge in edges)


def require_unwatched(source: LogitsSource) -> None:
    if source.watchers:
        raise Declined("the gradient of the logits themselves is wanted")
    if recompute.current_region() not in (None, source.region):
        raise Declined("the loss is checkpointed apart from the head")


def require_plain_graph(logits: RecordedLogits, trained: Sequence[LogitsSource], operands: Sequence[Tensor]) -> None:
    """Raises unless the gradient goes through torch's own operations to just these heads and plain tensors."""
    for source in logits.state.heads:
        require_unwatched(source)
    heads = [head and head.node for head in map(logits.state.heads.get, trained)]
    ends = {*heads, *[get_gradient_edge(x).node if x.requires_grad else None for x in operands]}
    seen, pending = set[Node | None](), [logits.grad_fn]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if node in ends:
            continue
        if only_passes_gradients(node.name()):
            node.set_materialize_grads(False)  # type: ignore[attr-defined]
        elif isinstance(node, BackwardCFunction) or not node.next_functions:
            raise Declined(INDIRECT)
        pending += [edge for edge, _ in node.next_functions]
    if not ends or not ends <= seen:
        raise Declined(INDIRECT)


class _DenseRoute(NamedTuple):
    """How to compute a fused result's gradient from the real logits."""

    watchers: list[Watchers]
    heads: dict[LogitsStep, tuple[Held, torch.Size]]  # for each root, its operands and the shape of its logits
    step: LogitsStep
    writes: tuple[LogitsStep, ...]
    stock: Callable[[Tensor], Tensor]
    health: Health | None  # None where the logits exist anyway

    def _logits(self, root: LogitsStep) -> Tensor:
        held, shape = self.heads[root]
        return head_logits(held.operands(), shape)

    def gradient(self, grad: Tensor) -> Tensor | None:
        if self.health is not None:
            building.note_built(self.health, building.GRADIENT)
        with _torch.disable_autocast():
            with torch.no_grad():
                (logits,) = run_steps(self._logits, [self.step], self.writes)
            (sink,) = next(iter(self.heads.values()))[0].in_graph
            return differentiate(self.stock, [logits + sink], [True], [grad])[0]


class _Switch(torch.autograd.Function):
    """Sends the gradient to the fused result, or to a sink that stands for the logits."""

    @staticmethod
    def forward(ctx: Any, route: _DenseRoute, fused: Tensor, sink: Tensor) -> Tensor:
        ctx.route = route
        ctx.set_materialize_grads(False)
        return fused.clone()  # The caller may change it in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        route: _DenseRoute | None = ctx.route
        if route is None:
            if grad is not None:
                raise RuntimeError(SECOND_BACKWARD)
            return None, None, None
        is_dense = grad is not None and (any(route.watchers) or torch.is_grad_enabled())
        found = (None, None, route.gradient(grad)) if is_dense and grad is not None else (None, grad, None)
        if not _torch.is_graph_kept():
            ctx.route = None  # It holds the labels and the head, and the node lives for as long as the loss is kept.
        return found


def through_switch(fused: Tensor, logits: RecordedLogits, stock: Callable[[Tensor], Tensor]) -> Tensor:
    """`fused`, which equals `stock(logits)`. Which route its gradient takes is only known in backward."""
    if not fused.requires_grad:
        return fused.detach()  # A view could not be changed in place in another grad mode.
    state = logits.state
    sink = with_value(logits, gradient_sink(torch.empty(0, dtype=logits.dtype, device=logits.device), logits.shape))
    heads = {source.root: (source.hold((sink,)), source.shape) for source in state.heads}
    health = state.source.health if state.source.has_head else None
    route = _DenseRoute([source.watchers for source in state.heads], heads, state.step, state.writes, stock, health)
    return _Switch.apply(route, fused, sink)
