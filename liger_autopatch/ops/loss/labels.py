"""Finds the rows that have a label and checks the labels' range, with at most one wait for the GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from liger_autopatch.core import _torch


def is_capturing(targets: Tensor) -> bool:
    """While a CUDA graph is being captured, the CPU may not wait at all."""
    return targets.is_cuda and torch.cuda.is_current_stream_capturing()


def asserted_in_range(targets: Tensor, width: int) -> Tensor:
    """Targets that are safe to index with, after stock's own check, which on a GPU is a device-side assertion."""
    safe = targets.clamp(0, width - 1)
    _torch.assert_on_device((safe == targets).all(), f"an index is out of bounds for a vocabulary of {width}")
    return safe


def _kept(labels: Tensor, ignore_index: int, width: int) -> Tensor:
    kept = labels != ignore_index
    outside = kept & ((labels < 0) | (labels >= width))
    if outside.any():
        raise IndexError(
            f"Target {int(labels[outside][0])} is out of bounds: a label must be below the vocabulary's size, "
            f"{width}, and not negative, or be ignore_index, {ignore_index}."
        )
    return kept


def kept_rows(targets: Tensor, ignore_index: int, width: int) -> Tensor | None:
    """The rows that have a label, or None for all. This waits for the GPU."""
    kept = _kept(targets.cpu(), ignore_index, width)
    return None if kept.all() else kept.nonzero()[:, 0].to(targets.device, non_blocking=True)


@contextlib.contextmanager
def checked_meanwhile(targets: Tensor, ignore_index: int, width: int) -> Iterator[Tensor]:
    """Yields targets that are safe to index with, and checks them once the block has queued its work on the GPU."""
    if is_capturing(targets):
        yield asserted_in_range(torch.where(targets == ignore_index, 0, targets), width)
        return
    labels = targets.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(targets.device).record_event() if targets.is_cuda else None
    yield targets.clamp(0, width - 1)
    if arrival is not None:
        arrival.synchronize()
    _kept(labels, ignore_index, width)
