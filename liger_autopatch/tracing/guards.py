"""Everything that a probe read, as one function of the module: equal results mean that the code would do the same."""

from __future__ import annotations

import dis
import enum
import functools
import itertools
import keyword
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_internals

from .graph import Mismatch

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum, type, types.EllipsisType)
FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
_GLOBAL_HOOKS = tuple(
    getattr(module_internals, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
_EFFECTS = frozenset({"print", "random"})


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run its class's `forward`."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or state.get("_compiled_call_impl")
        or any(_GLOBAL_HOOKS)
    )


def summarise(value: Any) -> Any:
    """What a probe could have learnt from a value, short of reading an object's attributes."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    if isinstance(value, dict):
        return tuple([(key, summarise(item)) for key, item in value.items()])
    if isinstance(value, (tuple, list, set)):
        return tuple([summarise(item) for item in value])
    if isinstance(value, types.MethodType):
        return value.__func__
    return value if isinstance(value, FUNCTIONS) else type(value)


def attribute(expression: str, name: str) -> str:
    usable = name.isidentifier() and not keyword.iskeyword(name)
    return f"{expression}.{name}" if usable else f"getattr({expression}, {name!r})"


def _has_effect(function: types.FunctionType) -> bool:
    """Effects outside the module, which no stand-in sees: a global or enclosing variable changed, output, a draw."""
    code = function.__code__
    steps = list(dis.get_instructions(code))
    for step, following in itertools.pairwise(steps):
        is_outside = step.opname.endswith("_GLOBAL") or (
            step.opname.endswith("_DEREF") and step.argval in code.co_freevars
        )
        if is_outside and (step.opname.startswith("STORE") or following.argval in ("append", "extend", "update")):
            return True
    return not _EFFECTS.isdisjoint(code.co_names)


class Reads:
    """Python expressions over the module, `m`."""

    def __init__(self) -> None:
        self.expressions: dict[str, None] = {}
        self._names: dict[str, Any] = {"summarise": summarise, "is_unhooked": is_unhooked}
        self._seen: set[Any] = set()

    def add(self, expression: str) -> None:
        self.expressions[expression] = None

    def add_value(self, expression: str, value: Any) -> None:
        simple = isinstance(value, PLAIN) and value is not None
        self.add(expression if simple else f"summarise({expression})")

    def add_code(self, function: Any, owner: nn.Module | None = None, expression: str = "m") -> None:
        """The globals, closure cells and class attributes that a function names, and those of its helpers."""
        if not isinstance(function, types.FunctionType) or (function, expression) in self._seen:
            return
        self._seen.add((function, expression))
        if (function.__module__ or "").partition(".")[0] == "torch":
            return
        if hasattr(function, "__wrapped__"):
            self.add_code(function.__wrapped__, owner, expression)
            return
        code = function.__code__
        if _has_effect(function):
            raise Mismatch("it has an effect besides its result")
        outside = [
            (f"{self._name(function.__globals__)}[{name!r}]", function.__globals__[name])
            for name in code.co_names
            if name in function.__globals__
        ]
        outside += [(f"{self._name(cell)}.cell_contents", cell.cell_contents) for cell in function.__closure__ or ()]
        for name in code.co_names if owner is not None else ():
            if hasattr(type(owner), name) and not hasattr(nn.Module, name):
                self.add(f"{name!r} in {expression}.__dict__")
                outside.append((attribute(f"type({expression})", name), getattr(type(owner), name)))
        for source, value in outside:
            if isinstance(value, (*PLAIN, *FUNCTIONS, list)) or type(value) is dict:
                self.add(f"summarise({source})" if isinstance(value, (list, dict)) else source)
                self.add_code(value, owner, expression)

    def _name(self, value: Any) -> str:
        self._names[name := f"o{id(value)}"] = value
        return name

    def compile(self) -> Callable[[Any], tuple[Any, ...]]:
        return eval(f"lambda m: ({''.join(f'{expression}, ' for expression in self.expressions)})", self._names)
