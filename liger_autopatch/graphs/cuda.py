"""Replay's calls to CUDA. Where there is no GPU, the tests put an emulation in their place."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from liger_autopatch.core import _torch, runtime
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.isolation import collector_paused
from liger_autopatch.ops.loss.logits.streams import reads_no_logits
from .policy import Timing, memory_budget

T = TypeVar("T")
_STALL_CYCLES = 15_000_000  # This is about 8 ms, which is longer than a layer's Python takes.


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        torch.cuda.init()
        self.device, self.generator = device, torch.cuda.default_generators[device.index]

    def stream(self) -> int:
        """The current stream. Declines under a capture of the script's own."""
        if torch.cuda.is_current_stream_capturing():
            raise Declined("the script is capturing a CUDA graph of its own")
        return _torch.current_raw_stream(self.device.index)

    def allocations(self) -> int:
        """How often torch has asked the driver for memory."""
        return torch.cuda.memory_stats_as_nested_dict(self.device)["num_device_alloc"]

    def timed(self, work: Callable[[], T]) -> tuple[T, Timing | None]:
        """Stalls the GPU while the CPU launches `work`. There is no timing if it allocates, which is slow only once."""
        stream, allocations = torch.cuda.current_stream(self.device), self.allocations()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream.record_event().synchronize()  # A full queue of launches would hold the CPU up.
        with torch.cuda.device(self.device):
            _torch.stall_gpu(_STALL_CYCLES)
        start.record(stream)
        began = time.perf_counter()
        result = work()
        cpu_seconds = time.perf_counter() - began
        end.record(stream)
        end.synchronize()
        timing = Timing(cpu_seconds, start.elapsed_time(end) / 1000)
        return result, timing if self.allocations() == allocations else None

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def memory(self) -> tuple[int, int]:
        """The device's total bytes, and the sum of this process's peak and other processes' use."""
        free, total = torch.cuda.mem_get_info(self.device)
        elsewhere = total - free - torch.cuda.memory_reserved(self.device)
        return total, elsewhere + self.peak()

    @contextlib.contextmanager
    def refusing_syncs(self) -> Iterator[None]:
        """Runs the block, and then declines if it synchronised with the GPU, which would invalidate a capture.

        The debug mode applies to the whole process, so it must only warn: another thread may synchronise meanwhile.
        """
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                torch.cuda.set_sync_debug_mode(mode or "warn")
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            raise Declined("it waits for the GPU, or copies a value to it from the CPU")

    def new_scratch(self) -> Scratch:
        return Scratch(self.device)


class Scratch:
    """The memory in which graphs keep their intermediate results. They run one at a time, and so all share it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes = device, 0
        self._handle = torch.cuda.graph_pool_handle()
        # A stream of its own puts cuBLAS's workspace in this memory. Elsewhere, freeing one graph could unmap it.
        self._stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # torch cannot reuse a pool after its last graph is gone.
        self._held: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    @property
    def held_bytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for x in list(self._held.values()))

    def hold(self, x: torch.Tensor) -> torch.Tensor:
        """Graphs that are captured later leave this memory alone, for as long as the result lives."""
        self._held[x.data_ptr()] = x
        return x

    def capture(
        self, work: Callable[[], object], will_hold: bool = False, lets_others_draw: bool = False
    ) -> torch.cuda.CUDAGraph:
        """Records the kernels that `work` launches, without running them.

        With `lets_others_draw`, other threads may draw random numbers meanwhile, and `work` may not.
        """
        free, total = torch.cuda.mem_get_info(self.device)
        # A capture can neither use torch's cached memory nor release it, and eager's activations have left much there.
        if free < memory_budget(total, 0) or (will_hold and not self._held):
            runtime.empty_cache()
        graph, before = reads_no_logits(torch.cuda.CUDAGraph()), torch.cuda.memory_reserved(self.device)
        self._first = self._first or graph
        with self._on_own_stream(), collector_paused():  # Destroying an old graph would invalidate the capture.
            with self._with_spare_generator() if lets_others_draw else contextlib.nullcontext():
                graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                work()
            finally:
                self.bytes += max(torch.cuda.memory_reserved(self.device) - before, 0)
                self._end(graph)
        return graph

    def reserve(self, count: int) -> None:
        """Call it inside a capture. One large block wastes less memory than a block for each of a layer's tensors."""
        if count > self.bytes:
            x = torch.zeros(16, 16, dtype=torch.bfloat16, device=self.device)
            torch.addmm(x[0], x @ x, x)  # cuBLAS's workspaces may outlive the graphs, and must not pin the block.
            torch.empty(count - self.bytes, dtype=torch.uint8, device=self.device)

    def borrow(self, x: torch.Tensor) -> torch.Tensor:
        """An alias of `x` that does not own its memory. The next graph may reuse that memory, and overwrite it."""
        own = x.untyped_storage()
        storage = _torch.storage_at(own.data_ptr(), x.device, own.nbytes())
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about an empty graph.
            try:
                graph.capture_end()
            except RuntimeError:
                # The capture has failed, but torch's allocator and generator may think that it is still going on.
                with contextlib.suppress(RuntimeError):
                    _torch.end_allocating_to_pool(self.device.index, self._handle)
                    _torch.release_pool(self.device.index, self._handle)
                empty = reads_no_logits(torch.cuda.CUDAGraph())
                empty.capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
                raise

    @contextlib.contextmanager
    def _with_spare_generator(self) -> Iterator[None]:
        """A capture claims the default generator's state as it begins, and a draw in another thread then raises."""
        generator = torch.cuda.default_generators[self.device.index]
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            yield
        finally:
            generator.graphsafe_set_state(state)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)


@functools.cache
def open_device(device: torch.device) -> CudaDevice:
    if device.type != "cuda" or runtime.INTERPRETED:
        raise Declined(runtime.NOT_ON_GPU)
    if torch.cuda.get_allocator_backend() != "native":  # Other allocators take freed memory back from a graph.
        raise Declined("torch's own caching allocator is not in use")
    return CudaDevice(device)
