"""One trainer's workload with one provider, as a job in a process of its own.

Every warm-up step and timed step has a new batch. The profiler slows the CPU, so it gives only the GPU's busy time:
further steps repeat the last timed batches under it, and idle time is what those batches took without it, less that.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

from transformers import PrinterCallback, TrainerCallback

import liger_autopatch
from benchmarks.harness import device, stages
from benchmarks.training import providers, trainers
from benchmarks.training.cell import SHORT_OF_MEMORY, release
from benchmarks.training.profiling import Cell, Profile, profiled
from benchmarks.training.workloads import TrainerSteps, Workload

COMPILING_STEPS = 2
LATE_CAPTURES = "the profiled steps captured graphs, so the idle time may be too low"
Collator = Callable[[list[Any]], Any]


class Stopwatch(TrainerCallback):
    """Times each step from the end of the one before, so that loading its batch and logging count."""

    def __init__(self, steps: TrainerSteps, is_ours: bool) -> None:
        self.steps, self.is_ours = steps, is_ours
        # These steps run while other jobs prepare. `replay` times eager calls, so ours soon needs the GPU alone.
        self.shared_steps = COMPILING_STEPS if is_ours else steps.warm_up
        self.seconds: list[float] = []
        self.cpu_seconds: list[float] = []
        self.metrics: dict[str, float] = {}
        self.notes: list[str] = []
        self.profile: Profile | None = None
        self.profiler = contextlib.ExitStack()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        device.reset_peak()
        self.start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.cpu_seconds.append(time.perf_counter() - self.start)
        device.synchronize()
        self.seconds.append(time.perf_counter() - self.start)
        if state.global_step == self.shared_steps:
            stages.wait_for_next_stage()
        if state.global_step == self.steps.warm_up:
            self.wait_for_the_gpu()
        if state.global_step == self.steps.last_timed:
            self.metrics = device.memory_metrics(self.warm_up_peak)
            self.notes += [SHORT_OF_MEMORY] * (device.allocator_retries() > self.retries)
            if self.steps.profiled:
                self.graphs = self.count_graphs()
                self.profile = self.profiler.enter_context(profiled(self.steps.profiled))
        if state.global_step == self.steps.last_timed + self.steps.profiled:
            self.end_profile()
            control.should_training_stop = True
        self.start = time.perf_counter()

    def wait_for_the_gpu(self) -> None:
        self.warm_up_peak = device.peak_gib()
        stages.wait_for_next_stage()
        self.retries = device.allocator_retries()
        device.reset_peak()

    def count_graphs(self) -> int:
        return sum(entry.graphs for entry in liger_autopatch.report().symbols) if self.is_ours else 0

    def end_profile(self) -> None:
        try:
            self.profiler.close()
        except (RuntimeError, ValueError) as error:
            self.profile = None
            self.notes.append(f"no profile: {error}")
        if self.profile:
            unprofiled = self.seconds[self.steps.last_timed - self.steps.profiled : self.steps.last_timed]
            self.metrics |= self.profile.idle(statistics.fmean(unprofiled))
            self.notes += [LATE_CAPTURES] * (self.count_graphs() > self.graphs)


def repeating(collate: Collator, steps: TrainerSteps) -> Collator:
    """Gives the profiled steps the rows of the last timed ones, in whatever order the trainer samples."""
    seen: list[list[Any]] = []

    def collate_or_repeat(rows: list[Any]) -> Any:
        is_profiled = steps.profiled and len(seen) >= steps.last_timed
        seen.append(seen[-steps.profiled] if is_profiled else rows)
        return collate(seen[-1])

    return collate_or_repeat


def logged_metrics(workload: Workload, logs: list[dict[str, float]]) -> dict[str, float]:
    """What the trainer's logs offer for comparing one provider with another."""
    if workload.task == "grpo":
        # Rounding changes the sampled tokens, so neither losses nor gradients compare. The amount of work does.
        return {"completion_tokens": statistics.fmean(log["completions/mean_length"] for log in logs)}
    # Until it has learned something, DPO's loss is log 2 plus rounding noise, so its log-probabilities are compared.
    losses = [-log["logps/chosen"] if "logps/chosen" in log else log["loss"] for log in logs]
    return {
        "first_loss": losses[0],
        "mean_loss": statistics.fmean(losses),
        "last_loss": losses[-1],
        "gradient_norm": logs[-1]["grad_norm"],
    }


def measure(workload: Workload, provider: str, steps: TrainerSteps) -> Cell:
    """The time is the timed steps' mean, so that captures count. Losses are the means that the trainer logs."""
    providers.set_up(provider, workload)
    watch = Stopwatch(steps, is_ours=providers.selection_of(provider) is not None)
    with tempfile.TemporaryDirectory() as folder:
        # The data and the learning rate depend on the budget, so it is the same however many steps are profiled.
        budget = trainers.Budget(folder, steps.last_timed + steps.timed, logging_steps=steps.timed)
        trainer = getattr(trainers, workload.trainer)(workload, budget)
        trainer.data_collator = repeating(trainer.data_collator, steps)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(watch)
        trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log and log["step"] <= steps.last_timed]
    timed = slice(steps.warm_up, steps.last_timed)
    metrics = watch.metrics | {
        "time_ms": 1000 * statistics.fmean(watch.seconds[timed]),
        "median_ms": 1000 * statistics.median(watch.seconds[timed]),
        "host_ms": 1000 * statistics.fmean(watch.cpu_seconds[timed]),
        "first_step_s": watch.seconds[0],
        **logged_metrics(workload, logs),
    }
    release(trainer.optimizer, trainer.model)
    return Cell(metrics, watch.seconds[timed], *providers.kernel_use(provider), watch.profile, watch.notes)
