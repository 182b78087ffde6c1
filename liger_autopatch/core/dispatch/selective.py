"""Selective checkpointing: a mode that saves the results of the operations which its policy names.

It expects the same operations in both runs, and no change to a result. So a kernel's own work is hidden from it, and is
always done again. Linear layers stay in its view, since their matmuls are what a policy saves. So does every
random draw: the recomputation skips those that were saved, and a hidden one would then get other numbers.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from liger_autopatch.core import _torch
from . import checking

T = TypeVar("T")
CHOOSES = "selective checkpointing chooses which of its matmuls are saved"
# These kernels work inside a layer. The others return tensor subclasses, which the mode would not understand.
KERNELS = frozenset(
    "rms_norm layer_norm rope swiglu geglu activation moe lora residual_norm qk_norm_rope shared_input attention "
    "delta_rule ssm_scan causal_conv replay".split()
)


class _Hidden(threading.local):
    mode: object = None  # This holds the mode while a kernel works out of its view.


_hidden = _Hidden()


def is_in_view() -> bool:
    """Whether selective checkpointing's is the thread's only dispatch mode."""
    if _torch.count_dispatch_modes() != 1 or _torch.lacks(_torch.Feature.SELECTIVE):
        return False
    return isinstance(_torch.dispatch_mode_at(0), _torch.SELECTIVE_MODES)


def is_active() -> bool:
    return _hidden.mode is not None or is_in_view()


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    outer, _hidden.mode = _hidden.mode, _torch.pop_dispatch_mode(None)
    try:
        yield
    finally:
        _torch.push_dispatch_mode(_hidden.mode)
        _hidden.mode = outer


def in_view(child: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Lets the mode see a kernel's call of one of the module's own children, or of its dropout."""
    mode = _hidden.mode
    if mode is None or checking.is_on():
        return child(*args, **kwargs)
    _torch.push_dispatch_mode(mode)
    _hidden.mode = None
    try:
        return child(*args, **kwargs)
    finally:
        _hidden.mode = _torch.pop_dispatch_mode(None)
