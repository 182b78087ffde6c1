"""Runs one call in a sandbox, and turns any failure into a reason."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from liger_autopatch import reporting
from liger_autopatch.core.threads import in_fresh_thread
from .isolation import CallerModes, collector_paused
from .recording import Abort, aborts
from .sandbox import Sandbox
from .sizes import UnknownSize

T = TypeVar("T")
_FAILS = "it does not run on stand-ins for its tensors and settings"


class Stopped(NamedTuple):
    """Why a recording did not finish."""

    reason: str
    detailed: str | None = None  # the reason and its exception, if the stand-ins' shapes may have caused it


class Session:
    """Captures the caller's modes and context variables, so that another thread can record its call."""

    def __init__(self) -> None:
        self.modes, self._context = CallerModes.current(), contextvars.copy_context()

    def run(self, sandbox: Sandbox, work: Callable[[], T]) -> T | Stopped:
        """Runs `work` in a thread of its own, and then releases the sandbox."""
        return in_fresh_thread(lambda: self._context.copy().run(self._run, sandbox, work))

    def _run(self, sandbox: Sandbox, work: Callable[[], T]) -> T | Stopped:
        # No exception may outlive this call. It would be in a cycle with these frames, which hold the real activations.
        swallowed: list[Abort] = []
        aborts.set(swallowed)
        self.modes.adopt()
        try:
            with collector_paused():
                return work()
        except torch.OutOfMemoryError:
            raise
        except Abort as refusal:
            if refusal.__cause__ is None and not isinstance(refusal, UnknownSize):
                return Stopped(str(refusal))
            return Stopped(str(refusal), reporting.with_cause(str(refusal), refusal.__cause__ or refusal))
        except Exception as error:
            return Stopped(_FAILS, reporting.with_cause(_FAILS, error))
        finally:
            swallowed.clear()
            sandbox.release()

    def call(
        self, sandbox: Sandbox, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object],
        records: bool = True,
    ) -> object:  # fmt: skip
        """Calls the function on admitted arguments, from inside `run`. Aborts if it had any side effect."""
        with sandbox.recorder if records else contextlib.nullcontext():
            result = sandbox.admit_constant(function)(*args, **kwargs)  # type: ignore[operator]
        if swallowed := aborts.get():
            raise swallowed[0]
        if CallerModes.current() != self.modes:
            raise Abort("it leaves gradients or autocast switched on or off")
        sandbox.require_unwritten()
        sandbox.guard_distinct()
        return result
