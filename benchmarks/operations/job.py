"""One kernel's benchmark with some of its providers, as a job in a process of its own."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch

from benchmarks.harness import device
from benchmarks.harness.compile_ahead import AheadCompiler
from benchmarks.harness.jobs import Outcome, failure
from benchmarks.operations import timing
from benchmarks.operations.case import Case
from benchmarks.operations.catalogue import Benchmark, Size

# This only guards against timing another function. The tests hold our kernels to the accuracy rule.
LARGEST_ERROR = 0.1
SAMPLE_SIZE = 2**20


def build_case(benchmark: Benchmark, size: Size) -> Case:
    module, _, name = benchmark.case.partition(":")
    torch.manual_seed(0)
    return getattr(importlib.import_module(f"benchmarks.operations.{module}"), name)(*size)


def sample_results(function: Callable[..., Any], inputs: timing.Tensors, with_backward: bool = True) -> timing.Tensors:
    """Evenly spread elements of each output and gradient."""

    def sample(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().flatten()[:: (tensor.numel() // SAMPLE_SIZE) | 1].to(torch.float32, copy=True)

    outputs = timing.as_tuple(function(*inputs))
    samples = [sample(output) for output in outputs]
    gradients = timing.backward(outputs, inputs, timing.gradients_for(outputs)) if with_backward else ()
    return samples + [sample(gradient) for gradient in gradients]


def check_agreement(results: timing.Tensors, expected: timing.Tensors) -> None:
    for position, (result, reference) in enumerate(zip(results, expected, strict=True)):
        error = ((result - reference).norm() / reference.norm()).item()
        if not error <= LARGEST_ERROR:
            raise ValueError(f"result {position} (outputs, then gradients) differs from eager's by {error:.2g}")


class Cells:
    """A benchmark's sizes and providers. A cell that fails at one stage is left out of the next."""

    def __init__(self, benchmark: Benchmark, sizes: Sequence[Size], providers: Sequence[str]) -> None:
        self.benchmark, self.sizes, self.providers = benchmark, sizes, providers
        self.outcomes: dict[tuple[Size, str], Outcome] = {}
        self.compiler = AheadCompiler()
        self.compiled = functools.cache(self.compiler.wrap)
        self.expected: timing.Tensors | None = None

    def each(self, stage: Callable[[Case, str], Any]) -> None:
        for size in self.sizes:
            case, self.expected = build_case(self.benchmark, size), None
            for provider in self.providers:
                if self.outcomes.get((size, provider), Outcome("ok")).status == "ok":
                    try:
                        self.outcomes[size, provider] = Outcome("ok", stage(case, provider))
                    except Exception as error:
                        self.outcomes[size, provider] = failure(error)
            del case

    def function(self, case: Case, provider: str) -> Callable[..., Any]:
        if provider == "compile":
            return self.compiled(case.providers["eager"])
        return (case.providers | case.gpu_providers)[provider]

    def compile(self, case: Case, provider: str) -> None:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):  # the GPU is shared at this stage
            if provider == "compile":
                self.compiler.compile(lambda: self.function(case, provider)(*case.inputs))
            elif provider in self.benchmark.forward_peers:
                self.function(case, provider)(*case.inputs)
            elif provider in ("liger", "flex", "fla", "ours"):
                outputs = timing.as_tuple(self.function(case, provider)(*case.inputs))
                timing.backward(outputs, case.inputs, [torch.ones_like(output) for output in outputs])
                del outputs
        device.empty_cache()

    def check(self, case: Case, provider: str) -> None:
        if provider == "floor":
            return
        if self.expected is None:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                self.expected = sample_results(case.providers["eager"], case.inputs)
        with_backward = provider not in self.benchmark.forward_peers
        results = sample_results(self.function(case, provider), timing.fresh(case.inputs), with_backward)
        if self.expected is not None:
            check_agreement(results, self.expected if with_backward else self.expected[: len(results)])

    def measure(self, case: Case, provider: str) -> dict[tuple[str, str], float]:
        if provider == "floor":
            forward, backward = case.floor_ms()
            times = {"forward": forward, "backward": backward, "both": forward + backward}
            return {(mode, "time_ms"): milliseconds for mode, milliseconds in times.items()}
        if provider in self.benchmark.forward_peers:
            return {("forward", "time_ms"): timing.gpu_ms(lambda: self.function(case, provider)(*case.inputs))}
        measure = timing.cpu_time if self.benchmark.cpu_time else timing.time_and_memory
        return measure(self.function(case, provider), case.inputs)


def run(
    benchmark: Benchmark, sizes: Sequence[Size], providers: Sequence[str]
) -> Generator[None, None, dict[tuple[Size, str], Outcome]]:
    cells = Cells(benchmark, sizes, providers)
    cells.each(cells.compile)
    device.release_memory()
    yield
    cells.each(cells.check)
    yield
    cells.each(cells.measure)
    with contextlib.suppress(RuntimeError):  # after a fault on the GPU, the cells before it still count
        device.empty_cache()
    return cells.outcomes
