"""Runs transformers' `get_rope_index` on the CPU. It gives each token its positions on the axes of a multi-axis rope.

That function loops over the rows and their images, and waits for the GPU a dozen times in each. Its inputs are a few
small tensors of integers, so the CPU gets the same results sooner. Code that could round in another way there,
or leave a CPU tensor on the model, stays on the GPU.
"""

from __future__ import annotations

import functools
import inspect
import types

import torch
from torch import Tensor

from liger_autopatch.core import _torch, runtime
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.bytecode import instructions, uses_of
from liger_autopatch.core.tracing.library import is_transformers
from liger_autopatch.core.trees import leaves_of, map_tensors, tensors_in
from liger_autopatch.reporting import harmless
from .pattern import VisionPattern

METHOD = "get_rope_index"
_NEEDS_GPU = "its positions cannot be computed on the CPU"
_ROUNDS = harmless("it uses fractions, which the CPU may round in another way")
_STORES = harmless("it stores more than its result, and later code expects that on the GPU")
_FOREIGN = harmless("it calls a helper that is not transformers' own, and that may expect tensors on the GPU")
# Adding and multiplying round in the same way on every device. These operations do not.
_INEXACT = frozenset({"/", "/=", "**", "div", "exp", "interpolate", "linspace", "log", "mean", "pow", "sqrt"})


@functools.lru_cache(maxsize=256)
def _why_code_is_bound(code: types.CodeType) -> str | None:
    steps = instructions(code)
    if any(step.opname in ("STORE_ATTR", "STORE_GLOBAL") for step in steps):
        return _STORES
    operators = ["/" if "TRUE_DIVIDE" in step.opname else step.argrepr for step in steps]  # Python 3.10 has the former.
    if not _INEXACT.isdisjoint((*operators, *code.co_names)):
        return _ROUNDS
    return next(filter(None, (_why_code_is_bound(x) for x in code.co_consts if isinstance(x, types.CodeType))), None)


def why_bound_to_device(function: types.FunctionType, owner: object) -> str | None:
    """Reads the code of a method of `owner`, and of the helpers that it calls. A first call shows only one path."""
    kind, functions = owner if isinstance(owner, type) else type(owner), [function]
    for found in functions:
        found = inspect.unwrap(found, stop=lambda x: not is_transformers(x))
        if not is_transformers(found):
            return _FOREIGN
        if reason := _why_code_is_bound(found.__code__):
            return reason
        for name in uses_of(found.__code__).names:
            helper = vars(owner).get(name, getattr(kind, name, found.__globals__.get(name)))
            helper = helper.__func__ if isinstance(helper, types.MethodType) else helper
            # A module also has methods such as `to`, but the code means a tensor's.
            if isinstance(helper, types.FunctionType) and helper not in functions and not hasattr(Tensor, name):
                functions.append(helper)
    return None


def _are_same(ours: object, stock: object) -> bool:
    def facts(result: object) -> list[object]:
        return [(x.device, x.dtype, x.shape, x.tolist()) if isinstance(x, Tensor) else x for x in leaves_of(result)]

    return facts(ours) == facts(stock)


class PositionsPattern(VisionPattern):
    formula = "the tokens' positions, on the CPU"

    def __init__(self) -> None:
        super().__init__()
        # The first call of each kind is compared with stock. A kind is the types of the arguments.
        self._verdicts: dict[tuple[type, ...], bool] = {}

    def nominates(self, function: types.FunctionType) -> bool:
        return function.__name__ == METHOD and is_transformers(function)

    def find(self, args: Args, kwargs: Kwargs) -> Replacement:
        return self

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        result = attempt(self.health, self._on_cpu, None, (patched, args, kwargs))
        return patched.stock(*args, **kwargs) if result is None else result

    def _on_cpu(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        leaves, given = leaves_of((args, kwargs)), tensors_in((args, kwargs))
        if not given or not (given[0].is_cuda or (runtime.INTERPRETED and given[0].is_cpu)):
            raise Declined(runtime.NOT_ON_GPU)
        if float in map(type, leaves) or any(type(x) is not Tensor or x.is_floating_point() for x in given):
            raise Declined(_ROUNDS)
        if reason := why_bound_to_device(patched.stock, args[0]):
            raise Declined(reason)
        device, kind = given[0].device, tuple(map(type, (*args, *kwargs.values())))
        if self._verdicts.get(kind) is False:
            raise Declined(_NEEDS_GPU)
        with torch.inference_mode(False):  # Only a plain tensor's version shows an edit.
            own_args, own_kwargs = copies = map_tensors((args, kwargs), lambda x: x.to("cpu", copy=True))
        versions = _torch.versions_of(tensors_in(copies))
        try:
            result = map_tensors(patched.stock(*own_args, **own_kwargs), lambda x: x.to(device, non_blocking=True))
        except Exception:  # If the inputs are at fault, stock code will raise the same error.
            raise Declined(_NEEDS_GPU) from None
        if versions != _torch.versions_of(tensors_in(copies)):
            raise Declined(_NEEDS_GPU)
        if kind not in self._verdicts:
            stock = patched.stock(*args, **kwargs)
            self._verdicts[kind] = _are_same(result, stock)
            return stock
        return result
