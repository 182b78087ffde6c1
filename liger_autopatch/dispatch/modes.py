"""The thread's autograd, autocast and checkpointing state, which work done ahead of a call must share with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks


def autocast_state() -> tuple[Any, ...]:
    on_gpu = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return on_gpu, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


def current() -> tuple[Any, ...]:
    """Each checkpointed region has saved-tensor hooks of its own, and is repeated with nothing from outside it."""
    autocast = torch._C._is_any_autocast_enabled() and autocast_state()
    return torch.is_grad_enabled(), autocast, _top_saved_tensors_default_hooks(True)


def same_call(x: Tensor) -> Callable[[Any], bool]:
    """A test that a child is later called on this tensor, unchanged, in the modes that hold now."""
    version, modes = x._version, current()
    return lambda given: given is x and x._version == version and current() == modes


def is_repeating() -> bool:
    """Whether backward is repeating a checkpointed forward, which must save exactly what it first saved."""
    return torch._C._current_autograd_node() is not None and _top_saved_tensors_default_hooks(True) is not None
