"""Everything that a probe read, as one function of the module: equal results mean that the code would do the same."""

from __future__ import annotations

import collections
import dis
import enum
import functools
import keyword
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_internals

from .graph import Mismatch

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum, type, types.EllipsisType)
FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
_ATOMS = frozenset({bool, int, float, str, type(None)})
_GLOBAL_HOOKS = tuple(
    getattr(module_internals, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
_EFFECTS = frozenset({"print", "open", "random"})
_MUTATORS = frozenset({"append", "appendleft", "extend", "update", "setdefault", "insert", "add"})
_STORES, _LOOKUPS = ("STORE_ATTR", "STORE_SUBSCR"), ("LOAD_ATTR", "LOAD_METHOD")
_MUTABLE = (list, dict, set, collections.deque, types.SimpleNamespace)
_TRUSTED = frozenset({"torch", *sys.stdlib_module_names})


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


def parameter(module: Any, name: str) -> Any:
    """`getattr`, without the failed lookup by which `nn.Module` finds a parameter."""
    found = module._parameters.get(name)
    return getattr(module, name) if found is None else found


def attribute(expression: str, name: str) -> str:
    usable = name.isidentifier() and not keyword.iskeyword(name)
    return f"{expression}.{name}" if usable else f"getattr({expression}, {name!r})"


class _Uses(NamedTuple):
    names: tuple[str, ...]  # of globals and attributes
    has_effect: bool  # one that no stand-in sees: a global or enclosing variable is set, there is output, or a draw
    mutated: frozenset[str]  # globals and enclosing variables named on a line that changes some object


@functools.lru_cache(maxsize=1024)
def _uses(code: types.CodeType, is_nested: bool = False) -> _Uses:
    """Read from the bytecode, that of inner functions and comprehensions included."""
    inner = [_uses(constant, True) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    starts = dict(dis.findlinestarts(code))
    lines: dict[Any, list[dis.Instruction]] = collections.defaultdict(list)
    line = None
    for step in dis.get_instructions(code):
        lines[line := starts.get(step.offset, line)].append(step)
    has_effect = not _EFFECTS.isdisjoint(code.co_names)
    mutated = {name for uses in inner for name in uses.mutated}
    for steps in lines.values():
        outside = [
            step
            for step in steps
            if step.opname.endswith("_GLOBAL") or (step.opname.endswith("_DEREF") and step.argval in code.co_freevars)
        ]
        has_effect |= any(s.opname == "STORE_GLOBAL" or (s.opname == "STORE_DEREF" and not is_nested) for s in outside)
        if any(s.opname in _STORES or (s.opname in _LOOKUPS and s.argval in _MUTATORS) for s in steps):
            mutated.update(step.argval for step in outside)
    names = dict.fromkeys((*code.co_names, *(name for uses in inner for name in uses.names)))
    return _Uses(tuple(names), has_effect or any(uses.has_effect for uses in inner), frozenset(mutated))


def _variable(function: types.FunctionType, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[name].cell_contents if name in cells else function.__globals__.get(name)


def _is_trusted(value: Any) -> bool:
    """torch's and Python's own functions, classes and modules, which a program does not edit between steps."""
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    is_code = isinstance(value, (types.ModuleType, type, *FUNCTIONS))
    return is_code and isinstance(name, str) and name.partition(".")[0] in _TRUSTED


class Reads:
    """Python expressions over the module, `m`."""

    def __init__(self) -> None:
        self.expressions: dict[str, None] = {}
        self._names: dict[str, Any] = {"summarise": summarise, "is_unhooked": is_unhooked, "parameter": parameter}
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
        if _is_trusted(function):
            return
        if hasattr(function, "__wrapped__"):
            self.add_code(function.__wrapped__, owner, expression)
            return
        uses, scope = _uses(function.__code__), function.__globals__
        outside = [(f"{self._name(scope)}[{name!r}]", scope[name]) for name in uses.names if name in scope]
        outside += [(f"{self._name(cell)}.cell_contents", cell.cell_contents) for cell in function.__closure__ or ()]
        for name in uses.names if owner is not None else ():
            if hasattr(type(owner), name) and not hasattr(nn.Module, name):
                self.add(f"{name!r} in {expression}.__dict__")
                outside.append((attribute(f"type({expression})", name), getattr(type(owner), name)))
        for base in type(owner).__mro__ if "super" in uses.names else ():
            self.add_code(vars(base).get(function.__name__), owner, expression)
        if uses.has_effect or any(isinstance(_variable(function, name), _MUTABLE) for name in uses.mutated):
            raise Mismatch(f"{function.__name__} has an effect besides its result")
        for source, value in outside + self._attributes(outside, uses.names):
            if isinstance(value, (*PLAIN, *FUNCTIONS, list, set, tuple)) or type(value) is dict:
                self.add(f"summarise({source})" if isinstance(value, (list, set, tuple, dict)) else source)
                self.add_code(value, owner, expression)

    @staticmethod
    def _attributes(outside: list[tuple[str, Any]], names: tuple[str, ...]) -> list[tuple[str, Any]]:
        """What may be read from a module, a class or an object that holds settings."""
        return [
            (attribute(source, name), vars(value)[name])
            for source, value in outside
            if hasattr(value, "__dict__") and not _is_trusted(value) and not isinstance(value, (Tensor, *FUNCTIONS))
            for name in names
            if name in vars(value) and isinstance(vars(value)[name], (*PLAIN, types.FunctionType))
        ]

    def _name(self, value: Any) -> str:
        self._names[name := f"o{id(value)}"] = value
        return name

    def compile(self) -> Callable[[Any], tuple[Any, ...]]:
        return eval(f"lambda m: ({''.join(f'{expression}, ' for expression in self.expressions)})", self._names)
