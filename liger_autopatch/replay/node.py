"""A replayed layer as one node of the autograd graph. Gradients return through autograd, as any others do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..kernels.runtime import PLAIN_TYPES
from ..ops.operation import differentiate
from ..ops.records import Gradient
from ..ops.unused import hide_from_hooks
from .call import Call
from .capture import Capture
from .policy import Kind


class _Pending:
    """A replay whose backward pass is still to come."""

    def __init__(self, capture: Capture, call: Call) -> None:
        self.capture, self.call, self.generator = capture, call, capture.pool.device.generator
        self.random_state = self.generator.get_state() if capture.draws else None
        self.versions = self._versions() if call.kind is Kind.KEPT else None

    def _versions(self) -> list[int]:
        return [-1 if x.is_inference() else _torch.version_of(x) for x in self.call.differentiable()]

    @contextlib.contextmanager
    def _drawing_again(self) -> Iterator[None]:
        assert self.random_state is not None
        now = self.generator.get_state()
        try:
            self.generator.set_state(self.random_state)
            yield
        finally:
            self.generator.set_state(now)

    def gradients(self, kept: Sequence[Tensor], grads: Sequence[Gradient]) -> Sequence[Gradient]:
        capture, call, count = self.capture, self.call, len(self.capture.saved)
        seeds = [x for at in capture.seeds if type(x := grads[at]) in PLAIN_TYPES and _torch.has_storage(x)]
        placement = call.find_placement()
        has_moved = placement != call.placement
        is_usual = len(seeds) == len(capture.seeds) == sum([grad is not None for grad in grads])
        can_follow = call.kind is Kind.KEPT and placement.quantised == call.placement.quantised
        with self._drawing_again() if capture.draws else contextlib.nullcontext():
            if not is_usual or torch.is_grad_enabled() or (has_moved and not can_follow):
                return self._through_python(grads, has_moved)
            if call.kind is Kind.CHECKPOINTED:
                capture.tally.count()  # as a recomputation would
            with self._following_weights(kept[count:]) if has_moved else contextlib.nullcontext():
                return capture.backward(call, kept[:count], seeds)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _following_weights(self, old: Sequence[Tensor]) -> Iterator[None]:
        """After `weight.data = ...` the graph reads the old memory. The ordinary path reads some weights anew."""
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

    def _through_python(self, grads: Sequence[Gradient], has_moved: bool) -> list[Gradient]:
        """For a second derivative, batched gradients, an unused result, a used cache, or weights that have moved."""
        call, setting = self.call, self.capture.setting
        if call.kind is Kind.KEPT and (has_moved or self.versions != self._versions() or not setting.still_holds(call)):
            raise RuntimeError(
                f"This backward pass has to run {setting.symbol.name} again, but its inputs, weights or settings have "
                "changed since its forward pass. Add -replay to LIGER_KERNELS."
            )
        tensors = call.differentiable()
        needs = [at in self.capture.gradients for at in range(len(tensors))]
        found = differentiate(lambda *xs: setting.outputs(call, xs, True), tensors, needs, grads)
        return [found[at] for at in self.capture.gradients]


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: _Pending, *_: Tensor) -> tuple[Tensor, ...]:
        capture, call = pending.capture, pending.call
        outputs, saved = capture.forward(call)
        if call.kind is Kind.CHECKPOINTED:
            ctx.save_for_backward(call.args[1])  # for the check of its version, which checkpointing makes too
        else:  # the aliases also keep the memory that the graph reads
            ctx.save_for_backward(*saved, *[call.weights[at].detach() for at in capture.read_weights])
        ctx.pending = pending
        ctx.set_materialize_grads(False)
        if capture.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[at] for at in capture.constant_outputs])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
        kept, pending = ctx.saved_tensors, ctx.pending
        if any(grad is not None for grad in grads):
            found = pending.gradients(kept, grads)
            if True in (is_unused := [grad is None for grad in found]):
                hide_from_hooks(ctx, is_unused)
        else:
            found = [None] * len(pending.capture.gradients)
        if not _torch.is_graph_kept():  # the node lives for as long as the script keeps its loss
            ctx.pending = None
        return None, *found


_apply = _torch.bare_apply(Replay)


def replay(capture: Capture, call: Call) -> Sequence[Tensor]:
    if capture.seeds:
        tensors = call.differentiable()
        outputs = _apply(_Pending(capture, call), *[tensors[at] for at in capture.gradients])
    else:
        with torch.no_grad():
            outputs, _ = capture.forward(call)
    capture.tally.count()
    return outputs
