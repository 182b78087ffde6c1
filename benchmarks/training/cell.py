"""One workload with one provider, as a job in a process of its own."""

import contextlib
import math
import statistics
import time
from collections.abc import Generator
from dataclasses import replace

import torch

from benchmarks.harness import device
from benchmarks.harness.compile_ahead import AheadCompiler
from benchmarks.training import providers
from benchmarks.training.models import build_model, draw_weights, sharing_memory
from benchmarks.training.profiling import Cell, profile_step
from benchmarks.training.step import Step
from benchmarks.training.workloads import Workload
from liger_autopatch import reporting

WARM_UP_STEPS = 3
REHEARSAL_MEMORY_SHARE = 0.12


def rehearse(workload: Workload, provider: str) -> float:
    """Runs a shallow model, to load libraries and compile kernels before the job's turn. Returns the seconds."""
    # Eager has nothing to compile, and its logits would crowd out the other jobs.
    vocabulary = 1024 if provider == "eager" else workload.shape.vocabulary
    layers = 2 if workload.lora_rank else 1  # under LoRA the first layer's input needs no gradient, unlike the others'
    shape = replace(workload.shape, layers=layers, vocabulary=vocabulary)
    device.limit_memory(REHEARSAL_MEMORY_SHARE)
    start = time.perf_counter()
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        step = Step(replace(workload, shape=shape, batch=min(workload.batch, 2)))
        start = time.perf_counter()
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


def allocator_retries() -> int:
    return torch.cuda.memory_stats().get("num_alloc_retries", 0) if device.on_gpu() else 0


def measure(workload: Workload, provider: str, steps: int, profile: bool) -> Generator[None, None, Cell]:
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
    first_loss, first_seconds, _ = device.timed(step)
    for _ in range(min(steps, WARM_UP_STEPS) - 1):
        step()
    device.synchronize()
    yield

    device.reset_peak()
    retries = allocator_retries()
    losses, seconds, host_seconds = zip(*(device.timed(step) for _ in range(steps)), strict=True)
    metrics = {
        "time_ms": 1000 * statistics.median(seconds),
        "host_ms": 1000 * statistics.median(host_seconds),
        "peak_gib": device.peak_gib(),
        "resident_gib": device.allocated_gib(),
        "working_gib": device.peak_gib() - device.allocated_gib(),
        "first_step_s": preparing + first_seconds,
        "first_loss": first_loss.item(),
        "last_loss": losses[-1].item(),
    }
    if not math.isfinite(metrics["first_loss"] + metrics["last_loss"]):
        raise ValueError(f"the loss went from {metrics['first_loss']} to {metrics['last_loss']}")
    calls, reasons = providers.kernel_use(provider, may_be_none=workload.small)
    notes, kernels = [], None
    if allocator_retries() > retries:
        notes.append("memory was short, so the allocator slowed the timed steps")
    if profile:
        try:
            kernels = profile_step(step)
        except (RuntimeError, ValueError) as error:
            notes.append(f"no profile: {error}")
    # Freed here, because the next job starts before this process has gone.
    for parameter in step.model.parameters():
        parameter.data = parameter.new_empty(0)
    step.optimizer.state.clear()
    device.empty_cache()
    return Cell(metrics, seconds, calls, reasons, kernels, notes)


def time_first_step(workload: Workload, provider: str) -> float:
    providers.set_up(provider, workload)
    seconds = device.timed(Step(workload))[1]
    providers.kernel_use(provider, may_be_none=workload.small)
    device.release_memory()
    return seconds
