"""A replayed run of layers as one node of the autograd graph. Gradients return through autograd, as any others do.

In stock, attention reads the KV cache's own tensors, so their hooks see its gradient. A layer that fills a cache is
therefore two nodes: one makes the keys and values, and the other takes the cache's tensors as inputs. Unless the script
has read the cache, the second one replays the whole backward pass, and the first has nothing to do.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import differentiate, joined
from liger_autopatch.core.autograd.records import Gradient
from liger_autopatch.core.autograd.unused import hide_from_hooks
from liger_autopatch.core.runtime import PLAIN_TYPES
from liger_autopatch.layer.eager import drawing_from
from .call import LayerCall
from .capture import Capture
from .policy import Kind
from .pool import SavedMemory

_PLACEHOLDER = torch.empty(0, device="meta")


class KVCacheAccess(NamedTuple):
    update: Callable[..., Sequence[Tensor]]  # It takes the keys and values of each of the layer's entries.
    is_read: Callable[[], bool]  # A script that has read the cache may be watching its gradient.


class _PendingBackward:
    """A replay whose backward pass is still to come. Autograd holds its hidden states."""

    saved: SavedMemory

    def __init__(self, capture: Capture, call: LayerCall, cache: KVCacheAccess | None) -> None:
        self.capture, self.call, self.generator = capture, call.with_hidden(_PLACEHOLDER), capture.pool.device.generator
        self.is_cache_read = cache.is_read if cache else bool
        self.random_state = self.generator.get_state() if capture.random_inputs else None
        self.versions = _torch.versions_of(self.call.differentiable()) if call.kind is Kind.SAVES_ACTIVATIONS else None

    def gradients(
        self, hidden: Tensor, weights: Sequence[Tensor], cached: Sequence[Tensor], grads: Sequence[Gradient]
    ) -> Sequence[Gradient]:
        """The capture's `gradients` in their order, and then the gradients of the `cached` keys and values."""
        capture, call = self.capture, self.call.with_hidden(hidden)
        grad_outputs = [
            x for at in capture.grad_outputs if type(x := grads[at]) in PLAIN_TYPES and _torch.has_storage(x)
        ]
        if call.is_staged and not all([x.untyped_storage().nbytes() or not x.numel() for x in call.weights]):
            raise RuntimeError(
                f"The backward pass has reached {capture.context.patched.name}, but FSDP has not gathered its weights. "
                "FSDP gathers them when a gradient reaches the output of the unit that holds them."
            )
        placement = call.find_placement()
        has_moved = placement != call.placement
        is_usual = len(grad_outputs) == len(capture.grad_outputs) == sum([grad is not None for grad in grads])
        can_follow = call.kind is Kind.SAVES_ACTIVATIONS and placement.quantised == call.placement.quantised
        with drawing_from(self.generator, self.random_state) if capture.random_inputs else contextlib.nullcontext():
            if not is_usual or torch.is_grad_enabled() or (has_moved and not can_follow) or self.is_cache_read():
                return self._eager_gradients(call, cached, grads, has_moved)
            if call.kind is Kind.CHECKPOINTED:
                capture.counts.count()  # An eager recomputation would be counted too.
            with self._following_weights(weights) if has_moved else contextlib.nullcontext():
                found = capture.backward(call, self.saved, grad_outputs, self._weights_to_stage(weights))  # type: ignore[arg-type]
        return [*found, *[None] * len(cached)]

    def _weights_to_stage(self, saved: Sequence[Tensor]) -> list[Tensor]:
        """After `weight.data = ...` eager reads the old values wherever it has saved a view of the weight."""
        capture = self.capture
        if not capture.staged:
            return []
        weights = [*self.call.weights]
        for x, at in zip(saved, capture.read_weights, strict=True):
            weights[at] = weights[at] if at in capture.live_weights else x
        return weights

    @contextlib.contextmanager
    def _following_weights(self, old: Sequence[Tensor]) -> Iterator[None]:
        """After `weight.data = ...` eager reads the new values, so they go into the graph's old memory for a while."""
        capture = self.capture
        live = [(x.data, at) for x, at in zip(old, capture.read_weights, strict=True) if at in capture.live_weights]
        values = [(x, x.clone(), self.call.weights[at].clone()) for x, at in live]
        try:
            for x, _, new in values:
                x.copy_(new)
            yield
        finally:
            for x, before, _ in values:
                x.copy_(before)

    def _eager_gradients(
        self, call: LayerCall, cached: Sequence[Tensor], grads: Sequence[Gradient], has_moved: bool
    ) -> list[Gradient]:
        """This serves second derivatives, batched gradients, unused results, read caches and moved weights."""
        context, tensors, count = self.capture.context, call.differentiable(), 1
        if len(call.layers) > 1:  # The loop may have ended early. Each layer has one output.
            count = max(at for at, grad in enumerate(grads) if grad is not None) + 1
            grads = grads[:count]
        if call.kind is Kind.SAVES_ACTIVATIONS and (
            has_moved or self.versions != _torch.versions_of(self.call.differentiable())
        ):
            raise RuntimeError(
                f"This backward pass has to run {context.patched.name} again, but its inputs or weights have been "
                "changed in place since its forward pass. Change them after backward, or add -replay to LIGER_KERNELS."
            )

        def run(*xs: Tensor) -> list[Tensor]:
            in_cache = iter(xs[len(tensors) :])

            def from_cache(*states: Tensor) -> tuple[Tensor, ...]:
                pairs = zip(states, in_cache, strict=False)
                return tuple(joined(x.detach().to(stored.dtype), stored) for x, stored in pairs)

            between = self.saved.copies if call.kind is Kind.CHECKPOINTED else ()
            return context.outputs(call, xs[: len(tensors)], count, from_cache if cached else None, between)

        needs = [at in self.capture.gradients for at in range(len(tensors))] + [x.requires_grad for x in cached]
        given = grads[: call.spec.results] if cached else grads
        found = differentiate(run, [*tensors, *cached], needs, given)
        return [*[found[at] for at in self.capture.gradients], *found[len(tensors) :]]


class _NodeOutputs(NamedTuple):
    """The outputs of a finished replay that one autograd node returns."""

    pending: _PendingBackward
    outputs: Sequence[Tensor]
    places: range  # their indices in `outputs`
    hidden: Tensor
    weights: Sequence[Tensor] = ()
    cached: Sequence[Tensor] = ()


class Replay(torch.autograd.Function):
    """The node's outputs are copies, so none of them aliases a graph's memory.

    Stock code mostly saves a cast of its input, which later edits do not reach. So without checkpointing this saves a
    clone of the input. The clone is also a last, hidden output, so that a second derivative can flow through it.
    """

    @staticmethod
    def forward(ctx: Any, part: _NodeOutputs, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.pending, made, ctx.places, hidden, weights, ctx.cached = part
        capture, outputs = part.pending.capture, [made[at] for at in part.places]
        constants = [made[at] for at in capture.constant_outputs if at in part.places]
        if capture.kind is Kind.SAVES_ACTIVATIONS:
            outputs.append(hidden := hidden.detach())
            constants += [hidden] * (0 not in capture.gradients)
        ctx.save_for_backward(hidden, *weights)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*constants)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Gradient) -> tuple[Gradient, ...]:
        count, found = len(ctx.places), list[Gradient]([None] * (len(ctx.needs_input_grad) - 1))
        if any(grad is not None for grad in given):
            (hidden, *weights), pending = ctx.saved_tensors, ctx.pending
            grads: list[Gradient] = [None] * len(pending.capture.outputs)
            grads[ctx.places.start : ctx.places.stop] = given[:count]
            if any(grad is not None for grad in grads):
                found = list(pending.gradients(hidden, weights, ctx.cached, grads))
            if len(given) > count and (of_snapshot := given[count]) is not None:
                found[0] = of_snapshot if found[0] is None else found[0] + of_snapshot
            is_unused = [grad is None for grad in found[: len(pending.capture.gradients)]]
            if True in is_unused:
                hide_from_hooks(ctx, is_unused + [False for x in ctx.cached if x.requires_grad])
        if not _torch.is_graph_kept():  # The node lives for as long as the script keeps its loss.
            ctx.pending = ctx.cached = None
        return None, *found


_apply = _torch.bare_apply(Replay)


def replay(capture: Capture, call: LayerCall, cache: KVCacheAccess | None) -> Sequence[Tensor]:
    """Returns the capture's outputs, less the keys and values that it has put in the cache itself."""
    pending = _PendingBackward(capture, call, cache) if capture.grad_outputs else None
    with torch.no_grad():
        outputs, saved = capture.forward(call)
        hidden = call.args[1].clone() if pending and call.kind is Kind.SAVES_ACTIVATIONS else call.args[1]
    capture.counts.count()
    if pending is None:
        return outputs
    pending.saved, count = saved, call.spec.results if cache else len(outputs)
    tensors = call.differentiable()
    tensors = [tensors[at] for at in capture.gradients]
    cached: Sequence[Tensor] = ()
    if cache is not None:
        places = range(count, len(outputs))
        cached = cache.update(*_apply(_NodeOutputs(pending, outputs, places, hidden), *tensors)[: len(places)])
    weights = [call.weights[at].detach() for at in capture.read_weights]  # These keep the memory that the graph reads.
    return _apply(_NodeOutputs(pending, outputs, range(count), hidden, weights, cached), *tensors, *cached)[:count]
