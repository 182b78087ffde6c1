"""Keeps deferred logits in step with CUDA streams and graphs, as if they had been computed when the head was called.

They are computed on the stream that made their operands, and any other stream waits for that. A graph's replay runs no
Python, so logits that are alive as a capture begins or ends are computed then: outside the graph, or as its last work.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

import torch
import wrapt
from torch import Tensor

_captures_begun = 0
_own_graphs: weakref.WeakSet[object] = weakref.WeakSet()


def reads_no_logits(graph: torch.cuda.CUDAGraph) -> torch.cuda.CUDAGraph:
    """Marks a graph of one layer, so that logits stay deferred across its capture."""
    _own_graphs.add(graph)
    return graph


def _current_capture() -> int:
    """The number of the capture that the current stream is part of, or 0."""
    return 1 + _captures_begun if torch.cuda.is_current_stream_capturing() else 0


class Origin:
    """The stream on which some logits were deferred. On a CPU this does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._capture = 0 if self._stream is None else _current_capture()
        self.is_captured = bool(self._capture)
        self._done: torch.cuda.Event | None = None

    def is_current(self) -> bool:
        return self._stream is None or torch.cuda.current_stream(self._stream.device) == self._stream

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream) if self._stream is not None else contextlib.nullcontext():
            yield
        self._done = None if self._stream is None else self._stream.record_event()

    def make_readable(self, value: Tensor) -> None:
        """Makes the current stream wait until `value` has been computed."""
        if self._stream is None or self._done is None or self.is_current():
            return
        if _current_capture() == self._capture:  # An event cannot cross the start or end of a capture.
            current = torch.cuda.current_stream(self._stream.device)
            current.wait_event(self._done)
            value.record_stream(current)


@functools.cache
def watch_captures(compute_all: Callable[[bool], bool]) -> None:
    """`compute_all(is_captured)` computes the logits that were deferred inside a capture, or those outside one, and
    says whether there were any."""

    def begin(method: Callable[..., None], graph: object, args: tuple, kwargs: dict) -> None:
        global _captures_begun
        if graph not in _own_graphs and compute_all(False):
            torch.cuda.synchronize()
        _captures_begun += 1
        method(*args, **kwargs)

    def end(method: Callable[..., None], graph: object, args: tuple, kwargs: dict) -> None:
        try:
            if graph not in _own_graphs:
                compute_all(True)
        finally:
            method(*args, **kwargs)

    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "capture_begin", begin)
    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "capture_end", end)
