"""The thread's autograd, autocast and checkpointing state. A precomputed result is valid only in the same state."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from liger_autopatch.core import _torch


def autocast_state() -> Hashable:
    on_gpu = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return on_gpu, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


def current() -> Hashable:
    """Each checkpointed region has saved-tensor hooks of its own, and is recomputed with nothing from outside it."""
    autocast = _torch.is_any_autocast_enabled() and autocast_state()
    return torch.is_grad_enabled(), autocast, _torch.saved_tensors_hooks(True)


def same_call(x: Tensor) -> Callable[[object], bool]:
    """A test that a child is later called on this tensor, unchanged, in the modes that hold now."""
    version, modes = _torch.version_of(x), current()
    return lambda given: given is x and _torch.version_of(x) == version and current() == modes
