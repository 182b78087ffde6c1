"""Everything that a probe read, as one function of the module: equal results mean that the code would do the same."""

from __future__ import annotations

import enum
import functools
import keyword
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from liger_autopatch.core._torch import is_unhooked

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum, type, types.EllipsisType)
FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
_ATOMS = frozenset({bool, int, float, str, type(None)})


def summarise(value: Any) -> object:
    """What a probe could have learnt from a value, short of reading an object's attributes."""
    kind = type(value)
    if kind in _ATOMS:  # this runs in every guard, so the usual cases come first and avoid `isinstance`
        return value
    if kind is nn.Parameter or isinstance(value, Tensor):
        return value.dtype, value.shape
    if isinstance(value, (tuple, list, set)):
        return tuple(value) if _ATOMS.issuperset(map(type, value)) else tuple(map(summarise, value))
    if isinstance(value, dict):
        if _ATOMS.issuperset(map(type, value.values())):
            return tuple(value.items())
        return tuple([(key, summarise(item)) for key, item in value.items()])
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, types.MethodType):
        return value.__func__
    return value if isinstance(value, FUNCTIONS) else type(value)


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr`, without the failed lookup by which `nn.Module` finds a parameter."""
    own = module._parameters
    return own[name] if name in own and name not in module.__dict__ else getattr(module, name)


def attribute(expression: str, name: str) -> str:
    usable = name.isidentifier() and not keyword.iskeyword(name)
    return f"{expression}.{name}" if usable else f"getattr({expression}, {name!r})"


class Guards:
    """Python expressions over the module, `m`."""

    def __init__(self) -> None:
        self.expressions: dict[str, None] = {}
        self._names: dict[str, Any] = {"summarise": summarise, "is_unhooked": is_unhooked, "parameter": parameter}

    def add(self, expression: str) -> None:
        self.expressions[expression] = None

    def add_value(self, expression: str, value: object) -> None:
        simple = isinstance(value, PLAIN) and value is not None
        self.add(expression if simple else f"summarise({expression})")

    def add_global(self, scope: dict[str, object], name: str) -> None:
        self.add(f"{self._name(scope)}[{name!r}]")

    def _name(self, value: object) -> str:
        self._names[name := f"o{id(value)}"] = value
        return name

    def compile(self) -> Callable[[object], tuple[object, ...]]:
        return eval(f"lambda m: ({''.join(f'{expression}, ' for expression in self.expressions)})", self._names)
