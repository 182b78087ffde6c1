"""Memory against the number of tokens, and the longest sequence that trains with checkpointing."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks.harness import device
from benchmarks.training import providers
from benchmarks.training.cell import rehearse, release
from benchmarks.training.step import Step
from benchmarks.training.workloads import Workload

GRAIN = 1024
SHARES_TRIED = (0.98, 0.94, 0.88, 0.8, 0.7)  # The predicted size ignores fragmentation, so less is tried.
TOP_LAYERS = 2


def predict(peaks: dict[int, float], capacity: float) -> int:
    """The length at which the line through two peaks reaches the capacity."""
    (short, low), (long, high) = sorted(peaks.items())
    if high <= low:
        raise ValueError(f"the peak did not grow from {short} to {long} tokens; probe with longer sequences")
    return int(long + (capacity - high) * (long - short) / (high - low))


def run_through_peak(step: Step) -> None:
    """Forward, loss and the top layers' backward. Each layer below needs the same, and frees a checkpoint."""
    layers = step.model.get_decoder().layers[-TOP_LAYERS:]
    step.loss().backward(inputs=[parameter for parameter in layers.parameters() if parameter.requires_grad])


def peak_at(step: Step, length: int, whole: bool) -> float | None:
    """GiB, or None if it ran out of memory."""
    step.optimizer.zero_grad()
    device.release_memory()
    device.reset_peak()
    step.draw_batches(length)
    try:
        step() if whole else run_through_peak(step)
        device.synchronize()
    except torch.cuda.OutOfMemoryError:
        return None
    return device.peak_gib()


def working_memory(
    workload: Workload, provider: str, lengths: Sequence[int]
) -> Generator[None, None, dict[int, float | None]]:
    """GiB for a whole step at each length, up to the first that runs out of memory."""
    providers.set_up(provider, workload)
    workload = replace(workload, length=lengths[0])
    rehearse(workload, provider)
    device.release_memory()
    yield

    step = Step(workload)
    step()  # This creates the optimizer's state.
    memory: dict[int, float | None] = {}
    for length in lengths:
        peak = peak_at(step, length, whole=True)
        memory[length] = None if peak is None else peak - device.allocated_gib()
        if peak is None:
            break
    providers.kernel_use(provider)
    step.optimizer.zero_grad()
    release(step.optimizer, step.model)
    return memory


def capacity_gib() -> float:
    return (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) / device.GIB


def measure(
    workload: Workload, provider: str, probes: tuple[int, int], confirm: str, memory: int | None
) -> dict[str, Any]:
    """Finds the longest sequence in three steps, where a search would take a dozen."""
    providers.set_up(provider, workload)
    if memory and device.on_gpu():
        if memory > capacity_gib():
            raise ValueError(f"--memory is {memory} GiB, but only {capacity_gib():.0f} are free")
        device.limit_memory(memory * device.GIB / torch.cuda.mem_get_info()[1])
    step = Step(workload)
    step.model.gradient_checkpointing_enable({"use_reentrant": False})
    step()  # This creates the optimizer's state.
    peaks = {length: peak_at(step, length, whole=False) for length in probes}
    providers.kernel_use(provider)
    measured = {length: peak for length, peak in peaks.items() if peak is not None}
    if len(measured) < len(probes):
        raise ValueError(f"{max(probes)} tokens do not fit; probe with shorter sequences")

    result: dict[str, Any] = {"probes": measured, "predicted": None, "tried": {}}
    if device.on_gpu():
        result["predicted"] = predict(measured, memory or capacity_gib())
        for share in SHARES_TRIED if confirm != "none" else ():
            length = int(result["predicted"] * share) // GRAIN * GRAIN
            result["tried"][length] = peak_at(step, length, whole=confirm == "step")
            if result["tried"][length] is not None:
                break
    del step
    device.release_memory()
    return result
