"""One workload with one provider, as a job in a process of its own."""

import contextlib
import gc
import statistics
import time
from collections.abc import Generator
from dataclasses import replace

import torch

from benchmarks.harness import device
from benchmarks.harness.compile_ahead import AheadCompiler
from benchmarks.training import providers
from benchmarks.training.batches import VARIED_BATCHES
from benchmarks.training.models import build_model, draw_weights, sharing_memory
from benchmarks.training.profiling import Cell, profiled
from benchmarks.training.step import Step
from benchmarks.training.workloads import Workload
from liger_autopatch import reporting

WARM_UP_STEPS = 3
RECURRING_PASSES = 2
REHEARSAL_MEMORY_SHARE = 0.2
SHORT_OF_MEMORY = "memory was short, so the allocator slowed the timed steps"


def rehearse(workload: Workload, provider: str) -> float:
    """Runs a shallow model, to load libraries and compile kernels before the job's turn. Returns the seconds."""
    # Eager has nothing to compile, and its logits would crowd out the other jobs.
    vocabulary = 1024 if provider == "eager" else workload.shape.vocabulary
    layers = 2 if workload.lora_rank else 1  # under LoRA the first layer's input needs no gradient, unlike the others'
    shallow = replace(
        workload,
        shape=replace(workload.shape.shallow(layers), vocabulary=vocabulary),
        teacher=workload.teacher and replace(workload.teacher.shallow(), vocabulary=vocabulary),
        # cuDNN plans attention for each size of batch, so varied batches are rehearsed as they are.
        batch=workload.batch if workload.documents else min(workload.batch, 2),
    )
    device.limit_memory(REHEARSAL_MEMORY_SHARE)
    start = time.perf_counter()
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        step = Step(shallow)
        start = time.perf_counter()
        for _ in step.batches:
            loss = step.loss()
            if loss.requires_grad:
                loss.backward()
        device.synchronize()
    device.limit_memory(1.0)
    reporting.reset()  # only the real model's calls may show that our kernels ran
    return time.perf_counter() - start


def compile_model(workload: Workload) -> tuple[Step, float]:
    with sharing_memory():
        model = build_model(workload)
    device.release_memory()
    compiler = AheadCompiler()
    step = Step(workload, compiler.wrap(model))
    start = time.perf_counter()
    compiler.compile(step.loss)
    return step, time.perf_counter() - start


def warm_up(step: Step, count: int) -> dict[str, float]:
    """The first step's time and loss, and the size of the last one's gradient."""
    metrics = {}

    def note_gradient(*_: object) -> None:
        if step.taken == count:
            gradients = [parameter.grad for parameter in step.trainable if parameter.grad is not None]
            norms = [torch.linalg.vector_norm(gradient, dtype=torch.float32) for gradient in gradients]
            metrics["gradient_norm"] = torch.stack(norms).norm().item()

    step.taken = 0
    with step.optimizer.register_step_pre_hook(note_gradient):
        loss, seconds, _ = device.timed(step)
        for _ in range(count - 1):
            step()
    device.synchronize()
    return metrics | {"first_step_s": seconds, "first_loss": loss.item()}


def let_sizes_recur(step: Step) -> None:
    """Replay captures a size when it comes round again. Nothing is updated, so the losses stay comparable."""
    for _ in range(RECURRING_PASSES * len(step.batches)):
        step.loss().backward()
        step.optimizer.zero_grad()


def measure(workload: Workload, provider: str, steps: int, profile: bool) -> Generator[None, None, Cell]:
    """Where lengths vary, the warm-up is the first pass over the batches and the timed steps are another."""
    providers.set_up(provider, workload)
    if provider == "compile":
        step, preparing = compile_model(workload)
    else:
        preparing = rehearse(workload, provider)
    device.release_memory()
    yield

    if provider == "compile":
        draw_weights(step.model._orig_mod)
    else:
        step = Step(workload)
    varied = workload.documents is not None
    device.reset_peak()
    metrics = warm_up(step, VARIED_BATCHES if varied else min(steps, WARM_UP_STEPS))
    metrics["first_step_s"] += preparing
    if varied and providers.selection_of(provider):
        let_sizes_recur(step)
    warm_up_peak = device.peak_gib()
    gc.collect()  # Otherwise the full collection that building the model has made due may fall in a timed step.
    yield

    device.reset_peak()
    retries = device.allocator_retries()
    timed = [device.timed(step) for _ in range(VARIED_BATCHES if varied else steps)]
    losses, seconds, cpu_seconds = zip(*timed, strict=True)
    average = statistics.fmean if varied else statistics.median
    metrics |= device.memory_metrics(warm_up_peak) | {
        "time_ms": 1000 * average(seconds),
        "host_ms": 1000 * average(cpu_seconds),
        "mean_loss": torch.stack(losses).float().mean().item(),
        "last_loss": losses[-1].item(),
    }
    notes, kernels = [SHORT_OF_MEMORY] * (device.allocator_retries() > retries), None
    if profile:
        try:
            with profiled() as trace:
                step()
        except (RuntimeError, ValueError) as error:
            notes.append(f"no profile: {error}")
        else:
            kernels = trace
            metrics |= kernels.idle(seconds[0] if varied else average(seconds))  # the first batch has come round again
    release(step.optimizer, step.model, step.teacher)
    return Cell(metrics, seconds, *providers.kernel_use(provider, may_be_none=workload.small), kernels, notes)


def release(optimizer: torch.optim.Optimizer, *models: torch.nn.Module | None) -> None:
    """The next job starts before this process has gone."""
    for model in models:
        for parameter in () if model is None else model.parameters():
            parameter.data = parameter.new_empty(0)
    optimizer.state.clear()
    device.empty_cache()


def time_first_step(workload: Workload, provider: str) -> float:
    providers.set_up(provider, workload)
    seconds = device.timed(Step(workload))[1]
    providers.kernel_use(provider, may_be_none=workload.small)
    device.release_memory()
    return seconds
