"""Copies a tree of modules without running their constructors or copying their weights.

Code that runs a module again uses a copy, since the module itself has the script's hooks, may be running in another
thread, and may be changed before backward.
"""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Mapping

from torch import Tensor, nn

from . import _torch
from .runtime import PLAIN_TYPES
from .wrappers import still_passes_on

TENSOR_TABLES = ("_parameters", "_buffers")
_CONTAINERS = frozenset({dict, list, set})


class ModuleCopier:
    """A copy starts with its original's attributes, and a subclass replaces some. Shared modules stay shared."""

    keeps_hooks = False

    def __init__(self) -> None:
        self.copies: dict[int, object] = {}  # Each key is the id of an original.

    def edit(self, module: nn.Module, state: dict) -> None:
        """Changes `state`, the `__dict__` of `module`'s copy. Its values are still shared, so never mutate them."""
        raise NotImplementedError

    def copy(self, module: nn.Module, substitute: nn.Module | None = None) -> nn.Module:
        """If `substitute` is given, it is copied in `module`'s place."""
        if id(module) not in self.copies:
            source = module if substitute is None else substitute
            state = vars(self.copies.setdefault(id(module), object.__new__(type(source))))
            state.update(vars(source), _modules=None)
            self.edit(source, state)
            for name in () if self.keeps_hooks else _torch.HOOK_TABLES:
                state[name] = {}
            state["_modules"] = {name: x if x is None else self.copy(x) for name, x in source._modules.items()}
        return self.copies[id(module)]  # type: ignore[return-value]


class _RerunCopier(ModuleCopier):
    """A wrapper refers to the original module, so a copy that kept it would compute with the original's weights."""

    root: nn.Module  # Its class's `forward` is called directly, so its wrapper never runs.

    def copy_root(self, module: nn.Module) -> nn.Module:
        self.root = module
        return self.copy(module)

    def detach_wrapper(self, module: nn.Module, state: dict) -> None:
        is_skipped = module is self.root or still_passes_on(module)
        own = self.copies[id(module)]
        for name, x in list(state.items()):
            is_method = type(x) is types.MethodType and x.__self__ is module
            if is_skipped and (name == "forward" or (is_method and x.__func__ is type(module).forward)):
                del state[name]
            elif is_method and not is_skipped:
                state[name] = types.MethodType(x.__func__, own)
            elif type(x) is functools.partial and x.args and x.args[0] is module and not is_skipped:
                state[name] = functools.partial(x.func, own, *x.args[1:], **x.keywords)


class _Snapshot(_RerunCopier):
    def edit(self, module: nn.Module, state: dict) -> None:
        if "forward" in state:
            self.detach_wrapper(module, state)
        copies = self.copies  # Containers that modules share must stay shared, since a guard may depend on that.
        for name, x in state.items():
            if type(x) in _CONTAINERS or name == "config":
                if id(x) not in copies:
                    copies[id(x)] = copy.copy(x) if name == "config" else x.copy()
                state[name] = copies[id(x)]


class _TensorSwap(_RerunCopier):
    keeps_hooks = True

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self.copies = dict(tensors)

    def edit(self, module: nn.Module, state: dict) -> None:
        if "forward" in state:
            self.detach_wrapper(module, state)
        find = self.copies.get
        for name in [name for name, x in state.items() if type(x) in PLAIN_TYPES]:
            state[name] = find(id(state[name]), state[name])
        for table in TENSOR_TABLES:
            state[table] = state[table] and {name: find(id(x), x) for name, x in state[table].items()}


def snapshot_of(module: nn.Module) -> nn.Module:
    """A copy that has the same weights and no hooks. Later changes of settings or adapters do not reach it."""
    return _Snapshot().copy_root(module)


def with_tensors_replaced(module: nn.Module, tensors: Mapping[int, Tensor]) -> nn.Module:
    """A copy that holds `tensors[id(x)]` in the place of `x`. It shares all else with `module`, hooks included."""
    return _TensorSwap(tensors).copy_root(module)
