"""Keeps a recording apart from the training step that caused it."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .guards import Guards

_AUTOCAST_DEVICES = ("cpu", "cuda")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keeps the finalizers of unrelated garbage from running inside the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CallerModes(NamedTuple):
    """The grad mode and autocast state of a call, which its recording must share."""

    grad: bool
    autocast: dict[str, torch.dtype | None]  # the dtype for each device type, or None where autocast is off

    @classmethod
    def current(cls) -> CallerModes:
        dtypes = {x: torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in _AUTOCAST_DEVICES}
        return cls(torch.is_grad_enabled(), dtypes)

    def guard(self, guards: Guards) -> None:
        guards.require(f"{guards.constant(torch.is_grad_enabled)}()", self.grad)
        guards.require_same(f"{guards.constant(torch.get_default_dtype)}()", torch.get_default_dtype())
        for kind, dtype in self.autocast.items():
            if guards.require(f"{guards.constant(torch.is_autocast_enabled)}({kind!r})", dtype is not None):
                guards.require_same(f"{guards.constant(torch.get_autocast_dtype)}({kind!r})", dtype)

    def adopt(self) -> None:
        """Sets the modes for the rest of this thread. Leaving a `torch.autocast` block would clear the user's cache."""
        torch.set_grad_enabled(self.grad)
        torch.autocast_increment_nesting()
        torch.set_autocast_cache_enabled(False)
        for kind, dtype in self.autocast.items():
            torch.set_autocast_enabled(kind, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(kind, dtype)
