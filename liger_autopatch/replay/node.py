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

_GONE = torch.empty(0, device="meta")


class _Pending:
    """A replay whose backward pass is still to come. Autograd holds its hidden states."""

    def __init__(self, capture: Capture, call: Call) -> None:
        self.capture, self.call, self.generator = capture, call.with_hidden(_GONE), capture.pool.device.generator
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

    def gradients(self, hidden: Tensor, kept: Sequence[Tensor], grads: Sequence[Gradient]) -> Sequence[Gradient]:
        capture, call, count = self.capture, self.call.with_hidden(hidden), len(self.capture.saved)
        seeds = [x for at in capture.seeds if type(x := grads[at]) in PLAIN_TYPES and _torch.has_storage(x)]
        placement = call.find_placement()
        has_moved = placement != call.placement
        is_usual = len(seeds) == len(capture.seeds) == sum([grad is not None for grad in grads])
        can_follow = call.kind is Kind.KEPT and placement.quantised == call.placement.quantised
        with self._drawing_again() if capture.draws else contextlib.nullcontext():
            if not is_usual or torch.is_grad_enabled() or (has_moved and not can_follow):
                return self._through_python(call, grads, has_moved)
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

    def _through_python(self, call: Call, grads: Sequence[Gradient], has_moved: bool) -> list[Gradient]:
        """For a second derivative, batched gradients, an unused result, a used cache, or weights that have moved."""
        setting = self.capture.setting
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
    """Checkpointing keeps a layer's input itself, and stock code mostly a cast of it, which later edits do not reach.

    So without checkpointing a snapshot is kept. It is a last, hidden output, for a second derivative to flow through.
    """

    @staticmethod
    def forward(ctx: Any, capture: Capture, call: Call, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.pending, hidden = _Pending(capture, call), call.args[1]
        outputs, saved = capture.forward(call)
        if call.kind is Kind.KEPT:
            outputs.append(hidden := hidden.clone())
        # The aliases also keep the memory that the graph reads.
        ctx.save_for_backward(hidden, *saved, *[call.weights[at].detach() for at in capture.read_weights])
        ctx.set_materialize_grads(False)
        constants = [outputs[at] for at in capture.constant_outputs]
        if call.kind is Kind.KEPT and 0 not in capture.gradients:
            constants.append(hidden)
        ctx.mark_non_differentiable(*constants)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Gradient) -> tuple[Gradient, ...]:
        (hidden, *kept), pending = ctx.saved_tensors, ctx.pending
        count = len(pending.capture.outputs)
        if any(grad is not None for grad in given[:count]):
            found = list(pending.gradients(hidden, kept, given[:count]))
        else:
            found = [None] * len(pending.capture.gradients)
        if len(given) > count and (of_snapshot := given[count]) is not None:
            found[0] = of_snapshot if found[0] is None else found[0] + of_snapshot
        if True in (is_unused := [grad is None for grad in found]) and False in is_unused:
            hide_from_hooks(ctx, is_unused)
        if not _torch.is_graph_kept():  # the node lives for as long as the script keeps its loss
            ctx.pending = None
        return None, None, *found


_apply = _torch.bare_apply(Replay)


def replay(capture: Capture, call: Call) -> Sequence[Tensor]:
    if capture.seeds:
        tensors = call.differentiable()
        outputs = _apply(capture, call, *[tensors[at] for at in capture.gradients])[: len(capture.outputs)]
    else:
        with torch.no_grad():
            outputs, _ = capture.forward(call)
    capture.tally.count()
    return outputs
