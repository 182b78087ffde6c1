"""Finds the rows that have a label and checks the labels' range, with at most one wait for the GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from liger_autopatch.core import _torch, recompute, runtime

FEW_IGNORED = 1 / 32  # Skipping a smaller share of the rows saves less than the wait for the labels costs.
FULL_BATCHES = 3  # After this many batches in a row with so few ignored rows, a loss no longer waits to skip them.
_full_batches = 0
_unfinished: dict[int, LabelCheck] = {}  # Each thread's latest check stays here until its backward pass ends.


def is_capturing(targets: Tensor) -> bool:
    """While a CUDA graph is being captured, the CPU may not wait at all."""
    return targets.is_cuda and torch.cuda.is_current_stream_capturing()


def asserted_in_range(targets: Tensor, width: int) -> Tensor:
    """Targets that are safe to index with, after stock's own check, which on a GPU is a device-side assertion."""
    safe = targets.clamp(0, width - 1)
    _torch.assert_on_device((safe == targets).all(), f"an index is out of bounds for a vocabulary of {width}")
    return safe


def _kept(labels: Tensor, ignore_index: int, width: int, origin: str = "") -> Tensor:
    global _full_batches
    kept = labels != ignore_index
    outside = kept & ((labels < 0) | (labels >= width))
    if outside.any():
        raise IndexError(
            f"Target {int(labels[outside][0])} is out of bounds: a label must be below the vocabulary's size, "
            f"{width}, and not negative, or be ignore_index, {ignore_index}.{origin}"
        )
    _full_batches = _full_batches + 1 if kept.sum() >= (1 - FEW_IGNORED) * len(kept) else 0
    return kept


def may_skip_rows(targets: Tensor, dtype: torch.dtype) -> bool:
    """Whether to wait for the labels and skip ignored rows, which a run of nearly full batches turns off.

    Masking rounds differently from skipping, and in fp16 it lets an ignored row overflow. So earlier batches have no
    say under deterministic algorithms or in fp16.
    """
    is_free = runtime.THRESHOLDS and dtype != torch.float16 and not torch.are_deterministic_algorithms_enabled()
    is_full = is_free and _full_batches >= FULL_BATCHES
    return not is_capturing(targets) and recompute.decide(may_skip_rows, not is_full)


def kept_rows(targets: Tensor, ignore_index: int, width: int) -> Tensor | None:
    """The rows that have a label, or None for all. This waits for the GPU."""
    kept = _kept(targets.cpu(), ignore_index, width)
    return None if kept.all() else kept.nonzero()[:, 0].to(targets.device, non_blocking=True)


class LabelCheck:
    """Starts copying the labels to the CPU. `finish` waits for that copy alone, and raises if one is out of range."""

    def __init__(self, targets: Tensor, ignore_index: int, width: int) -> None:
        self.labels, self.limits = targets.to("cpu", non_blocking=True, copy=True), (ignore_index, width)
        self.arrival = torch.cuda.current_stream(targets.device).record_event() if targets.is_cuda else None

    def finish(self, origin: str = "") -> None:
        if self.arrival is not None:
            self.arrival.synchronize()
        _kept(self.labels, *self.limits, origin)


def _finish_after_backward(step: torch.autograd.graph.Node, check: LabelCheck) -> None:
    thread = threading.get_ident()  # Backward may run in another thread.

    def finish() -> None:
        if _unfinished.get(thread) is check:
            _unfinished.pop(thread, None)
            check.finish()

    _unfinished[thread] = check
    step.register_prehook(lambda _: _torch.after_backward(finish))


def checked_meanwhile(
    targets: Tensor, ignore_index: int, width: int, loss_of: Callable[[Tensor], Tensor], is_brief: bool
) -> Tensor:
    """The loss of targets that are safe to index with. They are checked once its work has been queued on the GPU.

    `is_brief` means that this work is too short to keep the GPU busy during the wait. Then the check comes at the end
    of backward, or at this thread's next loss if that is sooner. Until then, a bad label makes the loss NaN.
    """
    if is_capturing(targets):
        return loss_of(asserted_in_range(torch.where(targets == ignore_index, 0, targets), width))
    if earlier := _unfinished.pop(threading.get_ident(), None):
        earlier.finish(" It was among the labels of the previous loss, which is NaN for that reason.")
    check, safe = LabelCheck(targets, ignore_index, width), targets.clamp(0, width - 1)
    loss = loss_of(safe)
    if not (is_brief and runtime.THRESHOLDS and loss.requires_grad):
        check.finish()
        return loss
    loss = loss + torch.where(((safe != targets) & (targets != ignore_index)).any(), torch.nan, 0.0).to(loss.dtype)
    assert loss.grad_fn is not None
    _finish_after_backward(loss.grad_fn, check)
    return loss
