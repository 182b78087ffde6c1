"""Runs a layer's Python for replay and unpadding, now or later, with the modes and random state of its first call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.scope import Args, Kwargs, Scope, running
from liger_autopatch.core.selection import Kernels
from liger_autopatch.integrations.attention import enable_sdpa_backends, sdpa_backends
from liger_autopatch.ops.common.dropout import seeds


class _InsideEagerCall(threading.local):
    layer = False


inside = _InsideEagerCall()


def run(patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
    """Dispatches the call again. Replay and unpadding's backward pass see `inside.layer`, and stand aside."""
    try:
        inside.layer = True
        return DISPATCHERS[patched](args, kwargs)
    finally:
        inside.layer = False


@contextlib.contextmanager
def drawing_from(generator: torch.Generator, start: int | Tensor | None) -> Iterator[None]:
    """Runs the block from a seed or a state, and then restores the generator. With None it does neither."""
    if start is None:
        yield
        return
    state, count = generator.get_state(), seeds.count
    try:
        generator.manual_seed(start) if isinstance(start, int) else generator.set_state(start)
        yield
    finally:
        generator.set_state(state)
        seeds.count = count


class CallModes(NamedTuple):
    """The kernels, the autocast and the backends of SDPA under which a call was made."""

    kernels: Kernels
    autocast: tuple[str, torch.dtype, bool]  # the arguments of `torch.autocast`
    backends: tuple[bool, ...]

    @classmethod
    def current(cls, kind: str) -> CallModes:
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return cls(running.scope.kernels, autocast, sdpa_backends())

    @contextlib.contextmanager
    def entered(self, with_gradients: bool) -> Iterator[None]:
        """This avoids `torch.autocast`, which would clear the script's cache of casts when it exits."""
        kind, dtype, is_enabled = self.autocast
        outer, caches = running.scope, torch.is_autocast_cache_enabled()
        before = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        backends = sdpa_backends()
        try:
            if backends != self.backends:
                enable_sdpa_backends(self.backends)
            running.scope = Scope(self.kernels)
            torch.set_autocast_cache_enabled(False)  # A cached cast would be made only once, outside a CUDA graph.
            torch.set_autocast_dtype(kind, dtype)
            torch.set_autocast_enabled(kind, is_enabled)
            with torch.set_grad_enabled(with_gradients):
                yield
        finally:
            running.scope = outer
            if backends != self.backends:
                enable_sdpa_backends(backends)
            torch.set_autocast_cache_enabled(caches)
            torch.set_autocast_dtype(kind, before[0])
            torch.set_autocast_enabled(kind, before[1])
