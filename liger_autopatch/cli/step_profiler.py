"""Profiles some steps of the user's program under `--compare`, unless the program has a profiler of its own."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from types import ModuleType

import wrapt

from . import gpu_time

VARIABLE = "_LIGER_PROFILED_STEPS"  # It holds step numbers, separated by commas.


class StepProfiler:
    def __init__(self, torch: ModuleType) -> None:
        self.steps: list[int] = []  # the steps that were profiled, and so slowed down
        self.milliseconds: dict[str, float] | None = None  # the last profile, by `gpu_time`'s groups
        self._torch, self._running = torch, contextlib.ExitStack()
        self._wanted = [int(step) for step in os.environ.get(VARIABLE, "").split(",") if step]
        self._events: list[gpu_time.Event] | None = None
        for profiler in (torch.profiler.profile, torch.autograd.profiler.profile):
            wrapt.wrap_function_wrapper(profiler, "__init__", self._give_way)

    def after_step(self, step: int) -> None:
        events, self._events = self._events, None
        if events is not None:
            from liger_autopatch.core.runtime import KERNEL_NAMES

            self._running.close()
            self.milliseconds = gpu_time.milliseconds_by_group(events, KERNEL_NAMES)
        if step + 1 in self._wanted:
            from liger_autopatch.core import _torch

            wanted, self._wanted = self._wanted, []  # Otherwise `_give_way` would take our profiler for the script's.
            if not _torch.lacks(_torch.Feature.COMPARING) and not _torch.is_profiling():
                self._events = self._running.enter_context(gpu_time.traced(self._torch.cuda.is_initialized()))
                self.steps.append(step + 1)
            self._wanted = wanted

    def _give_way(self, create: Callable[..., None], _instance: object, args: tuple, kwargs: dict) -> None:
        """Stops profiling when the script creates a profiler, since torch can run only one at a time."""
        if self._wanted:
            self._wanted, self._events = [], None
            self._running.close()
        create(*args, **kwargs)
