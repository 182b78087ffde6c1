"""Many steps of one workload, each on a new batch, as a job in a process of its own."""

import time
from collections.abc import Generator
from typing import Any
from unittest import mock

import liger_autopatch
from benchmarks.harness import device
from benchmarks.training import providers
from benchmarks.training.cell import rehearse, release
from benchmarks.training.step import Step
from benchmarks.training.workloads import Workload
from liger_autopatch.graphs.captures import Captures


def measure(workload: Workload, provider: str, marks: list[int]) -> Generator[None, None, dict[int, dict[str, float]]]:
    """The totals at each of the steps `marks`. Kernels are compiled beforehand, as in a job's second run."""
    providers.set_up(provider, workload)
    rehearse(workload, provider)
    device.release_memory()
    yield

    step = Step(workload)
    step.draw_batches(workload.length, marks[-1])
    yield

    capture, capturing, totals = Captures.capture, [], {}

    def timed_capture(*arguments: Any) -> Any:
        start = time.perf_counter()
        try:
            return capture(*arguments)
        finally:
            capturing.append(time.perf_counter() - start)

    device.reset_peak()
    start = time.perf_counter()
    with mock.patch.object(Captures, "capture", timed_capture):
        for count in range(1, marks[-1] + 1):
            step()
            if count in marks:
                device.synchronize()
                entries = liger_autopatch.report().symbols
                totals[count] = {
                    "total_s": time.perf_counter() - start,
                    "capture_s": sum(capturing),
                    "graphs": sum(entry.graphs for entry in entries),
                    "peak_gib": device.peak_gib(),
                }
    providers.kernel_use(provider, may_be_none=workload.small)
    release(step.optimizer, step.model, step.teacher)
    return totals
