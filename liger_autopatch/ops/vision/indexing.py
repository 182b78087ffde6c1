"""Indexes by positions in place of a boolean mask, in a model's helpers that write image features into its tokens.

For `x[mask]`, torch waits for the GPU to count the mask's positions, and does so again in backward. That wait comes
near the end of backward, so the optimizer's Python could not overlap with it. Given positions, backward never waits.
"""

from __future__ import annotations

import types
from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from liger_autopatch.core import _torch, runtime
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.tracing.bytecode import instructions
from liger_autopatch.core.tracing.library import is_transformers
from .pattern import VisionPattern


def writes_by_mask(function: object) -> bool:
    """Whether this method takes a mask and assigns to items. It must not use `self`, so it calls no module."""
    if not isinstance(function, types.FunctionType) or function.__name__ == "forward":
        return False
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    if names[:1] != ("self",) or not any("mask" in name for name in names) or not is_transformers(function):
        return False
    steps = instructions(code)
    used = [name for step in steps for name in (step.argval if type(step.argval) is tuple else (step.argval,))]
    return "self" not in used and any(step.opname == "STORE_SUBSCR" for step in steps)


class _ByPositions(TorchFunctionMode):
    """torch turns a mask into these same positions, so values and gradients are the same bits."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: tuple[Tensor, int, tuple[Tensor, ...]] | None = None  # a mask, its version and its positions

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        # A single value is written by `masked_fill`, which does not wait.
        if func is Tensor.__getitem__ or (
            func is Tensor.__setitem__ and type(args[2]) is Tensor and args[2].numel() > 1
        ):
            args = (args[0], self._index(args[0], args[1]), *args[2:])
        return func(*args, **kwargs or {})

    def _index(self, x: object, index: object) -> object:
        mask, *rest = index if type(index) is tuple and index else (index,)
        if type(x) is not Tensor or type(mask) is not Tensor or mask.dtype != torch.bool or mask.is_inference():
            return index
        fits = 0 < mask.ndim <= x.ndim - len(rest) and (mask.shape, mask.device) == (x.shape[: mask.ndim], x.device)
        if not fits or any(type(part) is not slice for part in rest):
            return index
        if self.latest is None or self.latest[0] is not mask or self.latest[1] != _torch.version_of(mask):
            self.latest = mask, _torch.version_of(mask), mask.nonzero(as_tuple=True)
        return *self.latest[2], *rest


class MaskIndexingPattern(VisionPattern):
    formula = "indexing by a mask's positions"
    needs_gradients = True

    def nominates(self, function: types.FunctionType) -> bool:
        return writes_by_mask(function)

    def find(self, args: Args, kwargs: Kwargs) -> Replacement | None:
        return self if torch.is_grad_enabled() else None

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        try:
            runtime.require_eager()
        except runtime.Unsupported as reason:
            self.health.count_stock(str(reason))
            return patched.stock(*args, **kwargs)
        with _ByPositions() as mode:
            result = patched.stock(*args, **kwargs)
        if mode.latest is not None:
            self.health.count_kernel()
        return result
