"""Decides which layers have room to hold their saved activations, from the memory that an eager pass takes.

In eager, the weights' gradients and an optimizer's temporaries, which may be as large, reuse the memory of freed
activations. Held activations are never freed, so all three together must stay near the job's peak. A fused optimizer
has no temporaries.
"""

from __future__ import annotations

import collections
import functools
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from liger_autopatch.core import _torch
from liger_autopatch.integrations.models import is_model_class

PEAK_GROWTH = 0.05  # Holding activations may raise the job's peak memory by this share.
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # These are torch's own, and have taken a step.


class _Measured(NamedTuple):
    model: int  # the id of the layer's model
    allocated: int  # the bytes in use after the layer's call


class _ToCome(NamedTuple):
    """The bytes that a model's step will allocate after its forward pass."""

    gradients: int
    temporaries: int  # An unfused optimizer may allocate as much as the trained weights take.
    tight_temporaries: int  # This smaller estimate leaves out the weights that a fused optimizer is known to update.


class Holding:
    """Records which layers have room to hold. It decides by layer, so dropped or reordered layers change nothing."""

    def __init__(self, peak: Callable[[], int]) -> None:
        """`peak` gives the most bytes that the job has had allocated."""
        self._peak = peak
        self.all_fit = True  # A layer that was not measured holds only if all the measured ones fit.
        self._fits: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        # This is the share of its model's layers that come before each layer.
        self.depths: weakref.WeakKeyDictionary[nn.Module, float] = weakref.WeakKeyDictionary()
        self._measured: weakref.WeakKeyDictionary[nn.Module, _Measured] = weakref.WeakKeyDictionary()
        self._to_come: dict[int, _ToCome] = {}  # The key is a model's id.

    def measure(self, layer: nn.Module, allocated: int) -> None:
        """Notes the bytes in use after an eager call of the layer."""
        model = _model_of(layer)
        self._measured[layer] = _Measured(id(model), allocated)
        if id(model) not in self._to_come:
            self._to_come[id(model)] = _to_come(model)

    def end_pass(self, all_or_none: bool) -> None:
        """Decides which measured layers fit. With `all_or_none`, one that does not fit rules out all."""
        if not self._to_come:
            return
        measured, peak = list(self._measured.items()), self._peak()
        gradients, temporaries, tight = map(sum, zip(*self._to_come.values(), strict=True))
        # The tight estimate has no slack to cover the graphs' scratch memory, so it may not raise the peak at all.
        room = max((1 + PEAK_GROWTH) * peak - temporaries, peak - tight) - gradients
        self._measured, self._to_come = weakref.WeakKeyDictionary(), {}
        self.all_fit &= all(x.allocated <= room for _, x in measured)
        totals, earlier = collections.Counter(x.model for _, x in measured), collections.Counter[int]()
        for layer, (model, allocated) in measured:
            self._fits[layer] = self._fits.get(layer, True) and (self.all_fit if all_or_none else allocated <= room)
            self.depths[layer] = earlier[model] / totals[model]
            earlier[model] += 1

    def fits(self, layer: nn.Module) -> bool:
        return self.all_fit or self._fits.get(layer, False)

    def admit(self, run: Sequence[nn.Module]) -> bool:
        """Whether all of a run's layers fit. If not, none of them counts as fitting from now on."""
        if all(map(self.fits, run)):
            return True
        self._fits.update(dict.fromkeys(run, False))
        return False


def _model_of(layer: nn.Module) -> nn.Module:
    """The outermost transformers model that is being called, or else the layer itself."""
    calls = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _torch.MODULE_CALL_CODE]
    modules = (frame.f_locals["self"] for frame in reversed(calls))
    return next((module for module in modules if is_model_class(type(module))), layer)


def _to_come(model: nn.Module) -> _ToCome:
    groups = [group for optimizer in list(_optimizers) for group in optimizer.param_groups]
    fused = {id(x) for group in groups if group.get("fused") for x in group["params"]}
    trained = [(x, x.numel() * x.element_size()) for x in model.parameters() if x.requires_grad and not is_lazy(x)]
    accumulated = [size for x, size in trained if x.is_leaf and x.grad is not None]
    total, unfused = sum(size for _, size in trained), sum(size for x, size in trained if id(x) not in fused)
    # To accumulate a gradient, backward makes a temporary of its size. That is freed before the optimizer's step.
    return _ToCome(total - sum(accumulated), total, max([unfused, *accumulated]))


@functools.cache
def watch_optimizers() -> None:
    """From now on, notes each of torch's optimizers that takes a step. What any other allocates is not known."""

    def note(optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and type(optimizer).__module__.startswith("torch.optim"):
            _optimizers.add(optimizer)

    register_optimizer_step_post_hook(note)
