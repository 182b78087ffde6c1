"""Runs a layer's Python, for a call that is not replayed, and for capturing and checking one that is."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch.scope import Args, Kwargs, Scope, running
from ..dispatch.symbol import Symbol
from ..layer.plan import LayerPlan, LayerPlans
from ..selection import Kernels
from .call import Call

_TABLES = ("_parameters", "_buffers")


class _Inside(threading.local):
    layer = False


inside = _Inside()


def run(symbol: Symbol, args: Args, kwargs: Kwargs) -> object:
    """The call as it would go if `replay` were not selected."""
    try:
        inside.layer = True
        return symbol(args, kwargs)
    finally:
        inside.layer = False


def leaf_like(x: Tensor) -> Tensor:
    """The same memory, without the script's hooks and outside its autograd graph, which belongs to another stream."""
    if type(x) is nn.Parameter:
        return nn.Parameter(x.detach(), x.requires_grad)
    return x.detach().requires_grad_(x.requires_grad)


def _twin(module: nn.Module, replaced: dict[int, object]) -> nn.Module:
    """A copy around other weights. The module itself may be running in another thread."""
    if id(module) not in replaced:
        twin = replaced[id(module)] = object.__new__(type(module))
        state = vars(module)
        vars(twin).update({name: replaced.get(id(x), x) if isinstance(x, Tensor) else x for name, x in state.items()})
        for table in _TABLES:
            vars(twin)[table] = {name: replaced.get(id(x), x) for name, x in state[table].items()}
        children = module._modules.items()
        vars(twin)["_modules"] = {name: None if x is None else _twin(x, replaced) for name, x in children}
    return replaced[id(module)]  # type: ignore[return-value]


class Setting(NamedTuple):
    """What it takes to run a call's Python again, at any time."""

    symbol: Symbol
    plans: LayerPlans
    plan: LayerPlan
    kernels: Kernels
    autocast: tuple[str, torch.dtype, bool]  # as `torch.autocast` takes them

    @contextlib.contextmanager
    def _modes(self, with_gradients: bool) -> Iterator[None]:
        """Not by `torch.autocast`, which would clear the script's cache of casts as it ends."""
        kind, dtype, is_enabled = self.autocast
        outer, caches = running.scope, torch.is_autocast_cache_enabled()
        before = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        try:
            running.scope = Scope(self.kernels)
            torch.set_autocast_cache_enabled(False)  # a cached cast would be made once, outside the graph
            torch.set_autocast_dtype(kind, dtype)
            torch.set_autocast_enabled(kind, is_enabled)
            with torch.set_grad_enabled(with_gradients):
                yield
        finally:
            running.scope = outer
            torch.set_autocast_cache_enabled(caches)
            torch.set_autocast_dtype(kind, before[0])
            torch.set_autocast_enabled(kind, before[1])

    def run(self, call: Call, tensors: Sequence[Tensor], with_gradients: bool, is_static: bool = False) -> object:
        """`tensors` stand for `call.differentiable()`. Returns None if the layer would no longer do the same."""
        count = len(call.inputs)
        replaced: dict[int, object] = dict(zip(map(id, call.form.weights(call.layer)), tensors[count:], strict=True))
        rest, kwargs = call.with_inputs(tensors[:count], is_static)
        args = (_twin(call.layer, replaced), *rest)
        with self._modes(with_gradients):
            if is_static and not self.plans.holds(self.plan, args, kwargs):
                return None
            return run(self.symbol, args, kwargs)

    def still_holds(self, call: Call) -> bool:
        with self._modes(True):
            return self.plans.holds(self.plan, call.args, call.kwargs)
