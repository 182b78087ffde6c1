"""Guards: conditions under which a recording stays valid, compiled into one function of `args` and `kwargs`."""

from __future__ import annotations

import functools
import keyword
import numbers
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .library import PLAIN

GuardFunction = Callable[[Sequence[object], Mapping[str, object]], bool]
GuardsForEach = Callable[[Iterable[nn.Module], Sequence[object], Mapping[str, object]], bool]
_COMPARED_BY_VALUE = (numbers.Number, str, bytes, range, torch.device)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
_ATOMS = frozenset({bool, int, float, str, type(None)})
_VARIABLE = re.compile(r"\b[sv]\d+\b")
_ASSIGNMENT = re.compile(r"([sv]\d+) = ")
_READS_MODULE = re.compile(r"\bargs\b(?!\[[1-9])")
_SOURCE = """
def check({parameters}):
    try:
{body}
        return True
    except Exception:
        return False
"""


class Guards:
    """Guards run in the order in which the code read its state, so each may rely on those before it."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._sizes: set[str] = set()
        self._variables: dict[str, str] = {}
        self._optional: dict[str, str] = {}  # assignments that are dropped if no guard uses their variable
        self._constants: dict[str, object] = {}

    def constant(self, value: object) -> str:
        """A name for this very object, which the compiled function keeps alive."""
        self._constants[name := f"c{id(value)}"] = value
        return name

    def provide(self, names: Mapping[str, object]) -> None:
        self._constants.update(names)

    def bind(self, expression: str) -> str:
        """A variable for the expression, so that it is evaluated once."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = name = f"v{len(self._variables)}"
            self._lines[f"{name} = {expression}"] = None
        return self._variables[expression]

    def bind_if_used(self, expression: str) -> str:
        """Like `bind`, for an expression that is no guard by itself, and so need not always be evaluated."""
        name = f"s{len(self._optional)}"
        self._optional[name] = line = f"{name} = {expression}"
        self._lines[line] = None
        return name

    def require(self, condition: str, outcome: bool = True) -> bool:
        """Guard that the condition has this outcome, and return the outcome."""
        self._lines[f"if {'not ' * outcome}({condition}): return False"] = None
        return outcome

    def require_size(self, condition: str) -> None:
        """Guard a tensor's shape. A cached refusal leaves these guards out if no size can have caused it."""
        self._sizes.add(f"if not ({condition}): return False")
        self.require(condition)

    def require_same(self, expression: str, value: object) -> None:
        """Guard that the expression gives this object, or an equal number or string of the same type."""
        name = self.constant(value)
        if isinstance(value, _COMPARED_BY_VALUE) and type(value) is not bool:
            self.require(f"(x := {expression}) is {name} or type(x) is {self.constant(type(value))} and x == {name}")
        elif expression != name:
            self.require(f"{expression} is {name}")

    def compile(self, with_sizes: bool = True) -> GuardFunction:
        """A guard that raises, as on a deleted attribute, has failed."""
        lines = [line for line in self._lines if with_sizes or line not in self._sizes]
        mentions = re.findall(r"\bs\d+\b", "\n".join(lines))
        unused = {line for name, line in self._optional.items() if mentions.count(name) == 1}
        return self._function("args, kwargs", [line for line in lines if line not in unused])

    def compile_for_each(self) -> GuardsForEach:
        """Checks other modules in place of `args[0]`, given that all the guards have just held for `args`.

        It leaves out the guards that cannot depend on the module, such as those on globals, classes and arguments.
        """
        of_module: set[str] = set()  # the variables whose values depend on the module
        repeated, others = [], []
        for line in self._lines:
            assigned = _ASSIGNMENT.match(line)
            if _READS_MODULE.search(line) or not of_module.isdisjoint(_VARIABLE.findall(line)):
                repeated.append(line)
                of_module.update(assigned.groups() if assigned else ())
            elif assigned:
                others.append((assigned[1], line))
        needed, once = set(_VARIABLE.findall("\n".join(repeated))), list[str]()
        for name, line in reversed(others):
            if name in needed:
                once.insert(0, line)
                needed.update(_VARIABLE.findall(line))
        loop = ["for module in modules:", *(f"    {line}" for line in ("args = module, *args[1:]", *repeated))]
        return self._function("modules, args, kwargs", once + loop)

    def _function(self, parameters: str, lines: Sequence[str]) -> Callable[..., bool]:
        source = _SOURCE.format(parameters=parameters, body="".join(f"        {line}\n" for line in lines))
        scope: dict = dict(self._constants)
        exec(compile(source, "<guards of a recording>", "exec"), scope)
        return scope.pop("check")


def attribute(expression: str, name: str) -> str:
    usable = name.isidentifier() and not keyword.iskeyword(name)
    return f"{expression}.{name}" if usable else f"getattr({expression}, {name!r})"


def summarise(value: Any) -> object:
    """A hashable summary of an argument, for a pattern's signature. Most objects count only by their type."""
    kind = type(value)
    if kind in _ATOMS:  # This runs on every call, so the usual cases come first and avoid `isinstance`.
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
    return value if isinstance(value, _FUNCTIONS) else type(value)
