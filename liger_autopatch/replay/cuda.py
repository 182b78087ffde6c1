"""All that replay asks of the device. The tests put an emulation in its place where there is no GPU."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

from .. import _torch
from ..kernels import runtime
from ..kernels.runtime import Declined
from ..logits.streams import reads_no_logits


class Graph(Protocol):
    def replay(self) -> None: ...


class Device:
    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.cuda.default_generators[device.index]
        self._last_call = torch.cuda.Event()

    def stream(self) -> int:
        """The current stream. Declines under a capture of the script's own."""
        if torch.cuda.is_current_stream_capturing():
            raise Declined("the script is capturing a CUDA graph of its own")
        return _torch.current_raw_stream(self.device.index)

    def is_waiting(self) -> bool:
        """Asked as a layer is called: whether the GPU has got as far as the call before. A busy one lags further."""
        has_caught_up = self._last_call.query()
        self._last_call.record(torch.cuda.current_stream(self.device))
        return has_caught_up

    def memory(self) -> tuple[int, int]:
        """The device's bytes, and the most that have been in use here and in other processes."""
        free, total = torch.cuda.mem_get_info(self.device)
        elsewhere = total - free - torch.cuda.memory_reserved(self.device)
        return total, elsewhere + torch.cuda.max_memory_allocated(self.device)

    def new_scratch(self) -> Scratch:
        return Scratch(self.device)


class Scratch:
    """The memory in which graphs keep their intermediate results. They run one at a time, and so all share it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes = device, 0
        self._handle = torch.cuda.graph_pool_handle()
        self._first: Graph | None = None  # torch cannot use a pool again once its last graph is gone

    def capture(self, work: Callable[[], None]) -> Graph:
        """`work` is recorded, and none of it is run."""
        graph, before = reads_no_logits(torch.cuda.CUDAGraph()), torch.cuda.memory_reserved(self.device)
        self._first = self._first or graph
        with _on_side_stream(self.device), _without_collection():
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                _abandon(graph)
                raise
            graph.capture_end()
        self.bytes += max(torch.cuda.memory_reserved(self.device) - before, 0)
        return graph


def _abandon(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a graph is empty
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has voided the capture. Torch's generator refuses to draw until some capture has ended well.
            empty = reads_no_logits(torch.cuda.CUDAGraph())
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):  # cuBLAS keeps a workspace for each stream, which would pin the scratch memory
        x = torch.zeros(16, 16, device=device)
        torch.addmm(x[0], x @ x, x)
    return stream


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    own, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(own)
    with torch.cuda.device(device), torch.cuda.stream(side):
        yield
    own.wait_stream(side)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """To destroy an old graph would void the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def open_device(device: torch.device) -> Device:
    if device.type != "cuda" or runtime.INTERPRETED:
        raise Declined(runtime.NOT_ON_GPU)
    return Device(device)
