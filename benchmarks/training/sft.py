"""TRL's SFTTrainer with its defaults, as a job in a process of its own."""

import contextlib
import itertools
import statistics
import tempfile
import time
from dataclasses import replace
from typing import Any

import datasets
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.harness import device, stages
from benchmarks.training import batches, providers
from benchmarks.training.cell import SHORT_OF_MEMORY, release
from benchmarks.training.models import lora_config
from benchmarks.training.profiling import Cell, Profile, profiled
from benchmarks.training.step import seeded_model
from benchmarks.training.workloads import Workload


class Stopwatch(TrainerCallback):
    """Times each step from the end of the one before, so that loading its batch and logging count."""

    def __init__(self, shared_steps: int, warm_up: int, timed: int, profile: bool) -> None:
        self.shared_steps = shared_steps  # These steps run while other jobs prepare.
        self.warm_up, self.last_timed, self.wants_profile = warm_up, warm_up + timed, profile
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
        if state.global_step == self.warm_up:
            self.wait_for_the_gpu()
        elif state.global_step == self.last_timed:
            self.metrics = device.memory_metrics(self.warm_up_peak)
            self.notes += [SHORT_OF_MEMORY] * (device.allocator_retries() > self.retries)
            if self.wants_profile:
                self.profile = self.profiler.enter_context(profiled())
        elif state.global_step > self.last_timed:
            self.end_profile()
        self.start = time.perf_counter()

    def wait_for_the_gpu(self) -> None:
        self.warm_up_peak = device.peak_gib()
        stages.wait_for_next_stage()
        self.retries = device.allocator_retries()
        device.reset_peak()

    def end_profile(self) -> None:
        try:
            self.profiler.close()
        except (RuntimeError, ValueError) as error:
            self.profile = None
            self.notes.append(f"no profile: {error}")
        if self.profile:
            # No batch comes twice, so this step's own time must do, though the profiler slows the CPU.
            self.metrics |= self.profile.idle(self.seconds[-1])


def make_dataset(workload: Workload, steps: int) -> datasets.Dataset:
    assert workload.documents is not None
    lengths = list(itertools.islice(batches.document_lengths(workload.documents), steps * workload.batch))
    documents = batches.draw_documents(lengths, workload.shape.vocabulary, torch.Generator().manual_seed(0))
    labels = [batches.labels_of(document, workload.prompt_share) for document in documents]
    columns = {"input_ids": documents, "labels": labels}
    return datasets.Dataset.from_dict({name: [row.tolist() for row in rows] for name, rows in columns.items()})


def make_trainer(workload: Workload, steps: int, folder: str) -> SFTTrainer:
    # The documents are token ids already, so only the padding token matters.
    words = Tokenizer(models.WordLevel({"<pad>": batches.PAD_TOKEN, "<end>": 1}, unk_token="<end>"))
    settings = SFTConfig(
        folder,
        max_steps=steps,
        per_device_train_batch_size=workload.batch,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not device.on_gpu(),
    )
    trainer = SFTTrainer(
        seeded_model(replace(workload, lora_rank=0)),
        settings,
        train_dataset=make_dataset(workload, steps),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>"),
        peft_config=lora_config(workload.lora_rank),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def measure(workload: Workload, provider: str, steps: int, profile: bool) -> Cell:
    """The median of `steps` steps, after half as many again to warm up. Losses are the means that the trainer logs."""
    datasets.disable_progress_bars()
    warm_up = steps * 3 // 2
    # `replay` reads how busy the GPU is, so ours has it alone once the kernels are compiled.
    watch = Stopwatch(2 if providers.selection_of(provider) else warm_up, warm_up, steps, profile)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(workload, warm_up + steps + 1, folder)
        trainer.args.logging_steps = min(trainer.args.logging_steps, steps // 2)
        trainer.add_callback(watch)
        trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log and log["step"] <= watch.last_timed]
    timed = slice(warm_up, watch.last_timed)
    metrics = watch.metrics | {
        "time_ms": 1000 * statistics.median(watch.seconds[timed]),
        "host_ms": 1000 * statistics.median(watch.cpu_seconds[timed]),
        "first_step_s": watch.seconds[0],
        "first_loss": logs[0]["loss"],
        "mean_loss": statistics.fmean(log["loss"] for log in logs if log["step"] > warm_up),
        "last_loss": logs[-1]["loss"],
        "gradient_norm": logs[-1]["grad_norm"],
    }
    release(trainer.optimizer, trainer.model)
    return Cell(metrics, watch.seconds[timed], *providers.kernel_use(provider), watch.profile, watch.notes)
