"""Makes the recomputation of a checkpointed region repeat the decisions of its forward pass.

Backward runs a region again and expects it to save the same tensors. By then much may differ: hooks and modes have come
or gone, a kernel has failed, the selection has changed, an offloaded input has come back with other strides. So each
decision that can change what is saved passes through here. The first run writes its answers in a journal, and the
recomputation reads them back. Outside a region an answer passes straight through.

A question is any hashable that names the decision. One that is asked several times gets its answers in order.
"""

from __future__ import annotations

import collections
import gc
import weakref
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar, cast

import torch

from . import _torch

T = TypeVar("T")
P = ParamSpec("P")
_KEY = "liger_autopatch_region"
_frames: weakref.WeakSet[object] = weakref.WeakSet()  # Autograd keeps each alive until its backward pass has run.


class Region:
    """One run of a function under non-reentrant checkpointing. The reentrant kind saves nothing in its first run."""

    def __init__(self, frame: object, is_recomputing: bool) -> None:
        journal: list[tuple[Hashable, object]] = vars(frame).setdefault(_KEY, [])
        self.journal, self.is_recomputing = journal, is_recomputing
        if not is_recomputing:
            _frames.add(frame)
        self.saved, self.stops_early = _torch.saved_by_frame(frame), _torch.stops_early(frame)
        self._answers: dict[Hashable, collections.deque[object]] = collections.defaultdict(collections.deque)
        for question, answer in journal if is_recomputing else ():
            self._answers[question].append(answer)

    def note(self, question: Hashable, answer: T) -> T:
        # A logging hook may call modules without gradients in only one of the runs, so such calls are kept apart.
        self.journal.append(((question, torch.is_grad_enabled()), answer))
        return answer

    def recall(self, question: Hashable, unasked: T) -> T:
        answers = self._answers.get((question, torch.is_grad_enabled()))
        return cast(T, answers.popleft()) if answers else unasked

    def decide(self, question: Hashable, answer: T) -> T:
        return self.recall(question, answer) if self.is_recomputing else self.note(question, answer)

    def revise(self, mark: int, answer: object) -> None:
        """Changes the answer at `journal[mark - 1]`, as when a kernel is tried and declines.

        Later answers are dropped, because the recomputation will not ask those questions.
        """
        if not self.is_recomputing:
            self.journal[mark - 1 :] = [(self.journal[mark - 1][0], answer)]


def current_region() -> Region | None:
    """The region whose hooks would receive a tensor that is saved for backward now."""
    hooks = _torch.saved_tensors_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    known = hooks[0].__dict__
    if _KEY not in known:
        frame, is_recomputing = _torch.checkpoint_frame(hooks[0])
        known[_KEY] = None if frame is None else Region(frame, is_recomputing)
    return known[_KEY]


def take_pending() -> bool:
    """Whether a backward pass may still recompute a region that has begun since the last call.

    Each counts only once, since a hook that keeps a layer's output can keep its region alive for good.
    """
    if _frames:
        gc.collect()  # A failed step leaves its autograd graph in a cycle.
    is_pending = bool(_frames)
    _frames.clear()
    return is_pending


def decide(question: Hashable, answer: T) -> T:
    """Returns `answer`, or in a recomputation the answer that the first run gave."""
    region = _torch.saved_tensors_hooks(True) and current_region()  # Testing for hooks first usually saves a call.
    return answer if region is None else region.decide(question, answer)


def decide_by(question: Hashable, find: Callable[P, T | None], *args: P.args, **kwargs: P.kwargs) -> T | None:
    """Like `decide`, but a recomputation skips `find`. It gets None, meaning stock, if the first run never asked."""
    region = _torch.saved_tensors_hooks(True) and current_region()
    if region is None:
        return find(*args, **kwargs)
    return region.recall(question, None) if region.is_recomputing else region.note(question, find(*args, **kwargs))


def run_sparingly(question: Hashable, run: Callable[[bool], T]) -> T:
    """Calls `run(is_last)`, an operation that saves tensors. If `is_last`, nothing will read its result.

    A recomputation stops as it saves its last tensor. A torch operation saves before it computes, so the last matmul
    is never repeated. Our operations save after they compute, so they must be told to skip that work.
    """
    region = current_region()
    if region is None:
        return run(False)
    if region.is_recomputing:
        return run(region.recall(question, None) == len(region.saved) and region.stops_early)
    before, result = len(region.saved), run(False)
    region.note(question, len(region.saved) if len(region.saved) > before else None)
    return result
