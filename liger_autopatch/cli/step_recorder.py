"""Runs inside the user's program under `--compare`: measures each optimizer step, and stops after the last."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import random
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import wrapt

from liger_autopatch import reporting
from liger_autopatch.config import rank
from liger_autopatch.reporting import announcing, verification
from . import gpu_time

VARIABLE = "_LIGER_COMPARE"  # "STEPS:FOLDER"
PROFILED_STEPS = "_LIGER_PROFILED_STEPS"  # It holds step numbers, separated by commas.
WITHOUT_CHECKPOINTING = "_LIGER_WITHOUT_CHECKPOINTING"
_RECORD = "record.json"
_ERROR = "error.txt"
_checkpointed: weakref.WeakSet[Any] = weakref.WeakSet()  # These models have switched checkpointing on or off.


@dataclass
class Record:
    """What rank 0 measured. A step's loss is the sum of the scalars that `backward` was called on."""

    losses: list[float | None] = field(default_factory=list)
    step_ends: list[float] = field(default_factory=list)  # seconds since torch was imported
    warming_steps: list[int] = field(default_factory=list)  # steps, from 1, with a new kernel or CUDA graph
    peak_bytes: int = 0
    on_gpu: bool = False
    interpreted: bool = False
    report: dict[str, Any] | None = None
    report_table: str = ""
    verification: str | None = None
    has_half_precision: bool = False  # TF32 counts too.
    profile: dict[str, float] | None = None  # milliseconds, by `gpu_time`'s groups
    profiled_steps: list[int] = field(default_factory=list)  # The profiler slowed these down.
    is_checkpointed: bool = False  # A transformers model has gradient checkpointing on.
    gpu_capacity: int = 0  # the memory of the smallest GPU that the job uses

    @property
    def entries(self) -> list[dict[str, Any]]:
        return self.report["symbols"] if self.report else []


def read_record(folder: Path) -> Record:
    path = folder / _RECORD
    return Record(**json.loads(path.read_text("utf-8"))) if path.exists() else Record()


def read_error(folder: Path) -> str | None:
    """The first uncaught exception in any process of the run."""
    path = folder / _ERROR
    return path.read_text("utf-8") if path.exists() else None


def start() -> None:
    steps, _, folder = os.environ[VARIABLE].partition(":")
    _record_uncaught_exception(Path(folder))
    # A script that sets no seed would otherwise differ from itself. Its own seeds come later, and win.
    random.seed(rank())
    wrapt.register_post_import_hook(lambda module: module.seed(rank()), "numpy.random")
    wrapt.register_post_import_hook(lambda torch: torch.manual_seed(rank()), "torch")
    wrapt.register_post_import_hook(lambda torch: _StepRecorder(torch, int(steps), Path(folder)).attach(), "torch")
    wrapt.register_post_import_hook(_watch_checkpointing, "transformers.modeling_utils")
    if not os.environ.get("LIGER_KERNELS"):
        wrapt.register_post_import_hook(_do_without_liger_kernel, "transformers.trainer")
        wrapt.register_post_import_hook(_keep_kernels_off, "liger_autopatch.core.selection")


def _watch_checkpointing(module: ModuleType) -> None:
    """The public methods have been renamed between releases, and notice a wrapper. They all lead to this one."""

    def switch(stock: Callable[..., None], model: object, args: tuple, kwargs: dict) -> None:
        _checkpointed.add(model)
        if not os.environ.get(WITHOUT_CHECKPOINTING):
            stock(*args, **kwargs)

    if hasattr(getattr(module, "PreTrainedModel", None), "_set_gradient_checkpointing"):
        wrapt.wrap_function_wrapper(module.PreTrainedModel, "_set_gradient_checkpointing", switch)


def _is_checkpointed() -> bool:
    return any(vars(module).get("gradient_checkpointing") for model in _checkpointed for module in model.modules())


def _keep_kernels_off(module: ModuleType) -> None:
    """Disables the kernels in the stock run, where the script itself may turn them on."""
    module.selection.disabled += 1


def _do_without_liger_kernel(module: ModuleType) -> None:
    """The patched run accepts `use_liger_kernel=True` where that package is missing, so the stock run must too."""

    def create(stock: Callable[..., None], _instance: object, args: tuple, kwargs: dict) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, module.TrainingArguments) and not importlib.util.find_spec("liger_kernel"):
                value.use_liger_kernel = False
        stock(*args, **kwargs)

    wrapt.wrap_function_wrapper(module.Trainer, "__init__", create)


def _record_uncaught_exception(folder: Path) -> None:
    previous = sys.excepthook

    def record(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        if folder.is_dir() and read_error(folder) is None:
            (folder / _ERROR).write_text(f"{kind.__name__}: {error}".strip(), "utf-8", "replace")

    sys.excepthook = record


class _StepProfiler:
    """Profiles some steps into the record, unless the program has a profiler of its own."""

    def __init__(self, torch: ModuleType, record: Record) -> None:
        self._torch, self._record, self._running = torch, record, contextlib.ExitStack()
        self._wanted = [int(step) for step in os.environ.get(PROFILED_STEPS, "").split(",") if step]
        self._events: list[gpu_time.Event] | None = None
        for profiler in (torch.profiler.profile, torch.autograd.profiler.profile):
            wrapt.wrap_function_wrapper(profiler, "__init__", self._give_way)

    def after_step(self, step: int) -> None:
        events, self._events = self._events, None
        if events is not None:
            from liger_autopatch.core.runtime import KERNEL_NAMES

            self._running.close()
            self._record.profile = gpu_time.milliseconds_by_group(events, KERNEL_NAMES)
        if step + 1 in self._wanted:
            from liger_autopatch.core import _torch

            wanted, self._wanted = self._wanted, []  # Otherwise `_give_way` would take our profiler for the script's.
            if not _torch.lacks(_torch.Feature.COMPARING) and not _torch.is_profiling():
                self._events = self._running.enter_context(gpu_time.traced(self._torch.cuda.is_initialized()))
                self._record.profiled_steps.append(step + 1)
            self._wanted = wanted

    def _give_way(self, create: Callable[..., None], _instance: object, args: tuple, kwargs: dict) -> None:
        """Stops profiling when the script creates a profiler, since torch can run only one at a time."""
        if self._wanted:
            self._wanted, self._events = [], None
            self._running.close()
        create(*args, **kwargs)


class _StepRecorder:
    def __init__(self, torch: Any, steps: int, folder: Path) -> None:
        self._torch = torch
        self._steps = steps
        self._folder = folder
        self._record = Record()
        self._losses: list[Any] = []
        self._unscaled_loss = None
        self._backward_is_new: bool | None = None  # It stays None in a script that never calls backward.
        self._clock_offset = time.perf_counter()  # It grows by the time spent recording, so that steps exclude that.
        self._progress = 0, 0
        self._profiler = _StepProfiler(torch, self._record)

    def attach(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        wrapt.wrap_function_wrapper(self._torch.autograd, "backward", self._backward)
        wrapt.wrap_function_wrapper(self._torch.amp.GradScaler, "scale", self._scale)
        wrapt.wrap_function_wrapper(self._torch.amp.GradScaler, "update", self._update_scale)
        register_optimizer_step_post_hook(self._step)

    def _is_scalar(self, value: object) -> bool:
        return isinstance(value, self._torch.Tensor) and value.numel() == 1

    def _backward(self, backward: Callable[..., object], _instance: object, args: tuple, kwargs: dict) -> object:
        self._backward_is_new = True
        # Reentrant checkpointing calls backward too, but with a list of tensors.
        if args and self._is_scalar(args[0]):
            self._losses.append(args[0].detach().clone() if self._unscaled_loss is None else self._unscaled_loss)
            self._unscaled_loss = None
            if not self._record.losses and not self._record.has_half_precision:
                self._record.has_half_precision = _has_half_precision(args[0])
        return backward(*args, **kwargs)

    def _scale(self, scale: Callable[..., object], _instance: object, args: tuple, kwargs: dict) -> object:
        if args and self._is_scalar(args[0]):
            self._unscaled_loss = args[0].detach().clone()
        return scale(*args, **kwargs)

    def _update_scale(self, update: Callable[..., object], _instance: object, args: tuple, kwargs: dict) -> object:
        self._losses.clear()  # Any that are left belong to a step that the scaler skipped.
        return update(*args, **kwargs)

    def _step(self, *_hook_arguments: object) -> None:
        if self._backward_is_new is False:
            return  # This is a second optimizer, or a wrapper around the first, in the same step.
        if self._backward_is_new:
            self._backward_is_new = False
        if self._torch.cuda.is_initialized():
            self._torch.cuda.synchronize()
        now = time.perf_counter()
        self._record.step_ends.append(now - self._clock_offset)
        self._record.losses.append(sum(float(loss) for loss in self._losses) if self._losses else None)
        self._losses.clear()
        if rank() == 0:
            self._profiler.after_step(len(self._record.losses))
            self._save()
        if len(self._record.losses) == self._steps:
            self._stop()
        self._clock_offset += time.perf_counter() - now

    def _save(self) -> None:
        record, cuda = self._record, self._torch.cuda
        gpus = range(cuda.device_count()) if cuda.is_initialized() else ()
        gpu_bytes = max((cuda.max_memory_allocated(gpu) + self._graph_scratch(gpu) for gpu in gpus), default=0)
        record.on_gpu = gpu_bytes > 0
        record.peak_bytes = max(record.peak_bytes, gpu_bytes or _peak_resident_bytes())
        used = [cuda.get_device_properties(gpu).total_memory for gpu in gpus if cuda.max_memory_allocated(gpu)]
        record.gpu_capacity = min(used, default=0)
        record.is_checkpointed = _is_checkpointed()
        record.interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if os.environ.get("LIGER_KERNELS"):
            report = reporting.current()
            record.verification = verification.verdict(report) if reporting.settings.verify else None
            record.report, record.report_table = report.as_dict(), str(report)
            progress = sum(x.kernel_calls > 0 for x in report.symbols), sum(x.graphs for x in report.symbols)
            record.warming_steps += [len(record.losses)] * (progress != self._progress)
            self._progress = progress
        announcing.write_atomically(str(self._folder / _RECORD), json.dumps(asdict(record)))

    def _graph_scratch(self, gpu: int) -> int:
        from liger_autopatch.graphs.pool import scratch_bytes

        return scratch_bytes(self._torch.device("cuda", gpu))

    def _stop(self) -> None:
        distributed = self._torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            distributed.barrier()
        sys.stdout.flush()
        sys.stderr.flush()
        # With SystemExit, a `finally` or an exit handler could save this half-trained model over a real checkpoint.
        os._exit(0)


def _has_half_precision(loss: Any) -> bool:
    """Whether anything behind the loss was computed below fp32."""
    from liger_autopatch.core import _torch

    if _torch.lacks(_torch.Feature.COMPARING) or (loss.is_cuda and _torch.allows_tf32()):
        return True
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in _torch.gradient_dtypes(node)):
                return True
            seen.add(node)
            pending += [edge for edge, _ in node.next_functions]
    return False


def _peak_resident_bytes() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
