"""Runs a layer's Python, for a call that is not replayed, and for capturing and checking one that is."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch import exposure
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.scope import Args, Kwargs, Scope, running
from liger_autopatch.core.runtime import PLAIN_TYPES
from liger_autopatch.core.selection import Kernels
from liger_autopatch.core.tracing.kv_cache import Answer
from liger_autopatch.core.trees import tensors_in
from liger_autopatch.integrations.attention import enable_sdpa_backends, sdpa_backends
from liger_autopatch.layer.plan import LayerPlan, LayerPlans
from liger_autopatch.ops.attention import borrowed_keys
from .call import Call

_TABLES = ("_parameters", "_buffers")
_NO_HOOKS: dict[str, dict] = {name: {} for name in _torch.HOOK_TABLES}


class _Inside(threading.local):
    layer = False


inside = _Inside()


def run(patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
    """The call as it would go if `replay` were not selected."""
    try:
        inside.layer = True
        return DISPATCHERS[patched](args, kwargs)
    finally:
        inside.layer = False


def leaf_like(x: Tensor) -> Tensor:
    """The same memory, without the script's hooks and outside its autograd graph, which belongs to another stream."""
    if type(x) is nn.Parameter:
        return nn.Parameter(x.detach(), x.requires_grad)
    return x.detach().requires_grad_(x.requires_grad)


def twin_of(module: nn.Module, replaced: dict[int, object]) -> nn.Module:
    """A copy around other weights. The module itself may be running in another thread."""
    if id(module) not in replaced:
        twin = replaced[id(module)] = object.__new__(type(module))
        state = vars(twin)
        state.update(vars(module))
        for name in [name for name, x in state.items() if type(x) in PLAIN_TYPES]:
            state[name] = replaced.get(id(state[name]), state[name])
        for table in _TABLES:
            state[table] = state[table] and {name: replaced.get(id(x), x) for name, x in state[table].items()}
        state["_modules"] = {name: None if x is None else twin_of(x, replaced) for name, x in module._modules.items()}
    return replaced[id(module)]  # type: ignore[return-value]


def twin_for(call: Call, layer: nn.Module, tensors: Sequence[Tensor]) -> nn.Module:
    """`layer` around the weights among `tensors`, which stand for `call.differentiable()`."""
    weights = zip(map(id, call.form.weights(layer)), tensors[len(call.inputs) :], strict=True)
    return twin_of(layer, dict(weights))


def snapshot_of(module: nn.Module, copies: dict[int, object]) -> nn.Module:
    """A copy around the same weights, which later hooks and later changes of settings or adapters do not reach.

    What the modules share, their copies share too, since a plan's guards may depend on that.
    """
    if id(module) not in copies:
        state = vars(copies.setdefault(id(module), object.__new__(type(module))))
        for name, x in vars(module).items():
            if name == "config" or type(x) in (dict, list, set):
                if id(x) not in copies:
                    copies[id(x)] = copy.copy(x) if name == "config" else x.copy()
                x = copies[id(x)]
            state[name] = x
        children = {name: x if x is None else snapshot_of(x, copies) for name, x in module._modules.items()}
        state.update(_NO_HOOKS, _modules=children)
    return copies[id(module)]  # type: ignore[return-value]


def without_weights(layer: nn.Module) -> nn.Module:
    """A snapshot that may outlive the layer's weights, since its own have a shape and take no memory."""
    plain = [x for x in (*layer.parameters(), *layer.buffers()) if type(x) in PLAIN_TYPES]
    empty: dict[int, object] = {id(x): nn.Parameter(x.new_empty(()).expand_as(x), x.requires_grad) for x in plain}
    return twin_of(snapshot_of(layer, {}), empty)


@contextlib.contextmanager
def drawing_from(generator: torch.Generator, start: int | Tensor | None) -> Iterator[None]:
    """`start` is a seed or a state. Unless it is None, the generator is put back afterwards."""
    if start is None:
        yield
        return
    state = generator.get_state()
    try:
        generator.manual_seed(start) if isinstance(start, int) else generator.set_state(start)
        yield
    finally:
        generator.set_state(state)


class Modes(NamedTuple):
    """The kernels, the autocast and the backends of SDPA under which a call was made."""

    kernels: Kernels
    autocast: tuple[str, torch.dtype, bool]  # as `torch.autocast` takes them
    backends: tuple[bool, ...]

    @classmethod
    def current(cls, kind: str) -> Modes:
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return cls(running.scope.kernels, autocast, sdpa_backends())

    @contextlib.contextmanager
    def entered(self, with_gradients: bool) -> Iterator[None]:
        """Not by `torch.autocast`, which would clear the script's cache of casts as it ends."""
        kind, dtype, is_enabled = self.autocast
        outer, caches = running.scope, torch.is_autocast_cache_enabled()
        before = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        backends = sdpa_backends()
        try:
            if backends != self.backends:
                enable_sdpa_backends(self.backends)
            running.scope = Scope(self.kernels)
            torch.set_autocast_cache_enabled(False)  # a cached cast would be made once, outside the graph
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


class Ran(NamedTuple):
    result: object
    stored: list[Tensor]  # for the KV cache, or to be lent


class Setting(NamedTuple):
    """What it takes to run a call's Python again, at any time."""

    patched: PatchedFunction
    plans: LayerPlans
    plan: LayerPlan
    modes: Modes
    # The layer's settings in every call that has this plan. A checkpointed layer has none, since in stock its
    # recomputation sees the settings of that moment.
    snapshot: nn.Module | None

    def run(
        self, call: Call, twin: nn.Module, tensors: Sequence[Tensor], with_gradients: bool, is_static: bool = False,
        answer: Answer | None = None,
    ) -> Ran | None:  # fmt: skip
        """`tensors` stand for `call.differentiable()`. Returns None if a static call would not do the same."""
        args, kwargs = call.form.with_blank_cache(*call.with_inputs(tensors[: len(call.inputs)], is_static), answer)
        args = (twin, *args[1:])
        with self.modes.entered(with_gradients), borrowed_keys.collecting(call.form.lends_keys) as attended:
            exposure.IS_IN_GRAPH.set(is_static)
            if is_static and not self.plans.holds(self.plan, args, kwargs):
                return None
            result = run(self.patched, args, kwargs)
            attended = [x.contiguous() for x in attended]
        return Ran(result, call.form.cache_in(args, kwargs).update.stored if call.form.store else attended)

    def outputs(
        self, call: Call, tensors: Sequence[Tensor], with_gradients: bool, answer: Answer | None = None
    ) -> list[Tensor]:
        twin = twin_for(call, self.snapshot or call.layer, tensors)
        return tensors_in([*(self.run(call, twin, tensors, with_gradients, answer=answer) or ())])
