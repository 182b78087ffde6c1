"""The evidence on whether a script uses a body's padded positions.

The first padded steps run in full. Padding is skipped once their gradients have all been zero there, and nothing else
has read it. The same signs are watched for afterwards, when they mean that a step has already been affected.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch, reporting
from ..batch.padding import RealTokens
from ..compat import caches
from ..reporting import Entry

WATCHED_STEPS = 2  # and one more for a call with a risk that no watched one had
READ_AT_ONCE = ("cpu",)  # the devices on which reading a gradient's summary is no wait
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


class Risk(enum.Flag):
    """What makes it likelier that padded positions are used."""

    NONE = 0
    LEFT_PADDING = enum.auto()  # the last pad predicts the first token
    ROUTER_LOGITS = enum.auto()  # a balancing loss may count the padding


class Evidence:
    """What is known of a body's calls with gradients, or of those without."""

    def __init__(self) -> None:
        self.steps = 0  # watched, and found not to use the padding
        self.risks = Risk.NONE  # that those steps had
        self.objection: str | None = None  # why the padding is kept for good

    def count(self, risks: Risk, is_new_step: bool = True) -> None:
        self.steps += is_new_step
        self.risks |= risks

    def suffices(self, risks: Risk) -> bool:
        return self.steps >= WATCHED_STEPS and risks in self.risks


class _Gradient(NamedTuple):
    """A gradient's summary, which stays on its device until the next call has to wait anyway."""

    flags: Tensor  # (3,): not zero at the padding; not zero at the real tokens; finite there
    was_skipped: bool
    risks: Risk
    may_overflow: bool


class Watch:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.training, self.evaluation = Evidence(), Evidence()
        self.pending: list[_Gradient] = []
        self.error: str | None = None  # in strict mode, until it has been raised
        self.is_step_counted = False  # a step may call the body several times before its one backward pass
        _watches.add(self)

    def object(self, evidence: Evidence, reason: str, consequence: str | None = None) -> None:
        """Keep the padding from now on. There is a `consequence` if it had already been skipped."""
        if evidence.objection is None:
            evidence.objection = reason
            self.entry.note(reason)
        if consequence is not None:
            reporting.warn_once(f"unpad {self.entry.name} {reason}", self._message(reason, consequence))

    def _message(self, reason: str, consequence: str) -> str:
        return (
            f"{self.entry.name} keeps its padding from now on: {reason}. {consequence} "
            "Add -unpad to LIGER_KERNELS to keep the padding from the start."
        )

    def judge(self, gradient: _Gradient, flags: Sequence[float]) -> None:
        at_padding, at_real, is_finite = flags
        if gradient.may_overflow and not is_finite:  # a loss scaler's overflow spreads, and that step is dropped
            return
        if at_padding and gradient.was_skipped:
            reason = "a gradient reached a skipped position"
            consequence = "Skipped positions hold zeros, so the last step's loss and gradients were not stock's."
            self.error = self._message(reason, consequence) if reporting.settings.strict else None
            self.object(self.training, reason, consequence)
        elif at_padding:
            self.object(self.training, "a gradient reaches its padded positions")
        elif at_real and not gradient.was_skipped:  # behind a head that starts at zero, no gradient says anything
            self.training.count(gradient.risks, is_new_step=not self.is_step_counted)
            self.is_step_counted = True

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`tensors` on the CPU. The pending gradients are judged in the same, single wait."""
        pending, self.pending = self.pending, []
        exact = [x.double() if x.is_floating_point() else x for x in tensors]  # they are joined in one dtype
        parts = [*exact, *[gradient.flags for gradient in pending]]
        if not parts:
            return []
        joined = torch.cat([part.to(parts[0].device).flatten() for part in parts]) if parts[1:] else parts[0].flatten()
        fetched = joined.cpu().split([part.numel() for part in parts])
        for gradient, flags in zip(pending, fetched[len(tensors) :], strict=True):
            self.judge(gradient, flags.tolist())
        return [values.view(tensor.shape) for values, tensor in zip(fetched, tensors, strict=False)]

    def raise_if_strict(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise RuntimeError(error)


class CallWatch:
    """Watches the results of one call, whose padding was skipped or was run in full."""

    def __init__(self, watch: Watch, evidence: Evidence, tokens: RealTokens, is_routed: bool) -> None:
        self.watch, self.evidence, self.tokens = watch, evidence, tokens
        self.risks = Risk.NONE if tokens.is_right_padded else Risk.LEFT_PADDING
        self.risks |= Risk.ROUTER_LOGITS if is_routed else Risk.NONE
        self.was_skipped = evidence.suffices(self.risks)
        kind = tokens.places.device.type
        self._is_fp16 = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16

    def note_gradient(self, grad: Tensor | None) -> None:
        if grad is None or not _torch.has_storage(grad):  # the latter is one of a batch of gradients, under vmap
            return
        (rows, length), index = self.tokens.shape, self.tokens.places.to(grad.device)
        peaks = torch.linalg.vector_norm(grad.detach().reshape(rows * length, -1), torch.inf, dim=1)
        real = peaks.index_select(0, index).max()
        flags = torch.stack([peaks.index_fill_(0, index, 0).max() != 0, real > 0, real.isfinite()])
        may_overflow = self._is_fp16 or grad.dtype == torch.float16
        gradient = _Gradient(flags, self.was_skipped, self.risks, may_overflow)
        if grad.device.type in READ_AT_ONCE:
            self.watch.judge(gradient, flags.tolist())
            self.watch.raise_if_strict()
        else:
            self.watch.pending.append(gradient)

    def follow_stock(self, results: Sequence[object], router_logits: Sequence[Tensor]) -> None:
        """Watch the results of a call that ran in full."""
        rows, length = self.tokens.shape
        for value in [*results, *router_logits]:
            if caches.is_cache(value):
                caches.on_first_use(value, lambda cache: self.note_cache_use())
            elif isinstance(value, Tensor) and (
                value.shape[:2] == (rows, length) or value.shape[:1] == (rows * length,)
            ):
                if value.requires_grad:
                    value.register_hook(self.note_gradient)
            elif isinstance(value, Tensor):
                self.watch.object(self.evidence, "it returns something that is not one value for each token")
        if router_logits and not any(value.requires_grad for value in router_logits):
            self.watch.object(self.evidence, "its router logits have no gradient to show whether their padding is used")
        if self.evidence is self.watch.evaluation:  # only a read could object, and the task model listens for one
            self.evidence.count(self.risks)

    def _note_read(self, reason: str) -> None:
        consequence = "What it read is stock's at the real positions, and comes from zeros at the skipped ones."
        self.watch.object(self.evidence, reason, consequence if self.was_skipped else None)

    def note_cache_use(self) -> None:
        self._note_read("the script uses the KV cache that it returns")

    def note_other_loss(self) -> None:
        """The model's loss is more than a token loss. With gradients, they show whether that uses the padding."""
        if self.evidence is self.watch.evaluation:
            self._note_read("without gradients, nothing shows whether the model's loss uses padded positions")

    def note_logits_read(self, reader: str) -> None:
        self._note_read(f"the script reads the full logits, for {reader}")


def _judge_pending() -> None:
    for watch in list(_watches):
        watch.fetch([])


reporting.before_reading.append(_judge_pending)
