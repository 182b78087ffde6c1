"""Runs DeepSpeed ZeRO-3's hooks around a computation of our own.

ZeRO-3 hooks every module. The hooks gather and release weights, and prefetch in the order in which modules have run, so
skipping them on one rank would change its collectives. But they never read a tensor's values. A kernel may therefore
take the place of a module's `forward`, if the hooks run where they do in stock, in forward and in backward.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from . import _torch

_HOMES = ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx")  # The second has a profiling decorator.


def _is_zeros(hook: object) -> bool:
    return getattr(hook, "__module__", None) in _HOMES


def has_only_zero_hooks(module: nn.Module) -> bool:
    """Whether ZeRO-3 manages the module, and nothing but its hooks stands between a call and the class's `forward`."""
    return "ds_id" in module.__dict__ and _torch.is_unhooked_but_for(module, _is_zeros)


def between_hooks(module: nn.Module, x: Tensor, compute: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """Calls the module on `x` with `compute` as its `forward`. The module's weights are whole while that runs."""
    after, before, *_ = _torch.hooks_in(module.__dict__)
    for hook in list(before.values()):
        if (args := hook(module, (x,))) is not None:
            (x,) = args
    y = compute(x)
    for hook in list(after.values()):
        if (result := hook(module, (x,), y)) is not None:
            y = result
    return y
