"""GPU time, CPU time and memory of a function's forward and backward."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.harness import device
from benchmarks.operations.catalogue import TIME_AND_MEMORY

HEAD_START_CYCLES = 8_000_000  # about 4 ms
Tensors = Sequence[torch.Tensor]


class Marks:
    """Milliseconds between points in the GPU's work.

    The GPU first evicts its cache and spins, while the CPU enqueues that work, so launch gaps are not counted.
    """

    def __init__(self) -> None:
        self.marks: list[Any] = []
        if device.on_gpu():
            _larger_than_cache().max()  # a read, which leaves nothing for the timed kernel to write back
            torch.cuda._sleep(HEAD_START_CYCLES)
        self.mark()

    def mark(self) -> None:
        if device.on_gpu():
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(1000 * time.perf_counter())

    def intervals(self) -> list[float]:
        device.synchronize()
        pairs = zip(self.marks, self.marks[1:], strict=False)
        return [start.elapsed_time(end) if device.on_gpu() else end - start for start, end in pairs]


@functools.cache
def _larger_than_cache() -> torch.Tensor:
    return torch.ones(2**25, device="cuda")


def repeats() -> int:
    return 9 if device.on_gpu() else 1


def gpu_ms(function: Callable[[], object]) -> float:
    def once() -> float:
        marks = Marks()
        function()
        marks.mark()
        return marks.intervals()[0]

    with torch.no_grad():
        function()
        return statistics.median(once() for _ in range(repeats()))


@functools.cache
def bytes_per_ms() -> float:
    source = torch.randn(2**28 if device.on_gpu() else 2**12, device=device.name())
    copy = torch.empty_like(source)
    return 2 * source.nbytes / gpu_ms(lambda: copy.copy_(source))


def memory_floor(size: int, forward: int, backward: int) -> Callable[[], tuple[float, float]]:
    """The time to move `size` bytes that many times, at the speed of a large copy."""
    return lambda: (forward * size / bytes_per_ms(), backward * size / bytes_per_ms())


def as_tuple(outputs: torch.Tensor | Tensors) -> tuple[torch.Tensor, ...]:
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def fresh(tensors: Tensors) -> list[torch.Tensor]:
    """Copies, because some peers overwrite their inputs and incoming gradients."""
    return [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]


def gradients_for(outputs: Tensors) -> list[torch.Tensor]:
    """The same values for every provider, in the layout of its own outputs."""
    torch.manual_seed(1)
    return [
        torch.empty_like(output).copy_(torch.randn(output.shape, device=output.device))
        if output.dim()
        else torch.ones_like(output)  # a loss: some peers skip work when its gradient is exactly one
        for output in outputs
    ]


def backward(outputs: Tensors, inputs: Tensors, gradients: Tensors) -> Tensors:
    return torch.autograd.grad(outputs, [tensor for tensor in inputs if tensor.requires_grad], gradients)


def time_and_memory(function: Callable[..., Any], inputs: Tensors) -> dict[tuple[str, str], float]:
    """Memory is the peak above the inputs and incoming gradients."""
    gradients = gradients_for(as_tuple(function(*fresh(inputs))))

    def times() -> tuple[float, float, float]:
        arguments, incoming = fresh(inputs), fresh(gradients)
        marks = Marks()
        outputs = as_tuple(function(*arguments))
        marks.mark()
        backward(outputs, arguments, incoming)
        marks.mark()
        forward_ms, backward_ms = marks.intervals()
        return forward_ms, backward_ms, forward_ms + backward_ms

    def peaks() -> tuple[float, float, float]:
        arguments, incoming = fresh(inputs), fresh(gradients)
        before = device.allocated_gib()
        device.reset_peak()
        outputs = as_tuple(function(*arguments))
        forward_gib = device.peak_gib() - before
        device.reset_peak()
        backward(outputs, arguments, incoming)
        backward_gib = device.peak_gib() - before
        return forward_gib, backward_gib, max(forward_gib, backward_gib)

    memory = peaks()
    medians = map(statistics.median, zip(*(times() for _ in range(repeats())), strict=True))
    return dict(zip(TIME_AND_MEMORY, (*medians, *memory), strict=True))


def cpu_time(function: Callable[..., Any], inputs: Tensors) -> dict[tuple[str, str], float]:
    calls = 50 if device.on_gpu() else 1
    arguments = fresh(inputs)
    gradients = gradients_for(as_tuple(function(*arguments)))

    def microseconds(call: Callable[[], object]) -> float:
        def batch() -> None:
            for _ in range(calls):
                call()

        return 1e6 / calls * statistics.median(device.timed(batch)[1] for _ in range(repeats()))

    both = microseconds(lambda: backward(as_tuple(function(*arguments)), arguments, gradients))
    with torch.no_grad():
        return {("both", "host_us"): both, ("no_grad", "host_us"): microseconds(lambda: function(*arguments))}
