"""What is sent to a job's process, and what comes back."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Job:
    function: str  # "module:name", so that the scheduling process never imports torch
    arguments: tuple[Any, ...] = ()
    selection: str | None = None  # the process's LIGER_KERNELS
    environment: dict[str, str] = field(default_factory=dict)
    background: bool = False  # it prepares for a long time, in little GPU memory


@dataclass(frozen=True)
class Outcome:
    status: str  # ok, oom, timeout, error or skipped
    value: Any = None
    note: str = ""


def failure(error: Exception) -> Outcome:
    message = str(error).strip().partition("\n")[0][:300]
    if type(error).__name__ == "OutOfMemoryError" or "out of memory" in message:
        return Outcome("oom")
    return Outcome("error", note=message if type(error) is ValueError else f"{type(error).__name__}: {message}")
