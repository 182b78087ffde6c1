"""Patches a function in place, by giving it generated code that has the same parameters and calls a dispatcher.

The function object stays the one that the model, its decorators, accelerate's wrappers and transformers' tables already
hold, so all of them reach the dispatcher, and its signature and readable source stay stock's.
"""

from __future__ import annotations

import collections
import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling  # noqa: F401  (the dispatchers use it)

from liger_autopatch.core import _torch
from liger_autopatch.core.selection import Selection
from .dispatcher import DISPATCHERS, Dispatcher
from .patched import PATCHED, PatchedFunction
from .plans import Pattern
from .scope import Args, Kwargs

ANCHOR = "__liger_autopatch__"  # The generated code finds this module by a global of this name.
DISPATCHER_FILE = "<liger-autopatch dispatcher of"  # The generated code's file name begins like this.

DISPATCHING = (Dispatcher.__call__.__code__, Dispatcher._is_idle.__code__, Selection.for_call.__code__)

stocks: dict[str, types.FunctionType] = {}
dispatchers: dict[str, Dispatcher] = {}
compiled: set[str] = set()
on_compiled: list[Callable[[PatchedFunction], None]] = []

# With these globals, the generated code returns its arguments instead of dispatching them.
_ECHO = {
    ANCHOR: types.SimpleNamespace(is_compiling=bool, dispatchers=collections.defaultdict(lambda: lambda *both: both))
}

_DISPATCHER = """
def enclosing({free}):
    def dispatcher({parameters}):
        {keep_free}
        if {anchor}.is_compiling():
            {anchor}.note_compiled({key!r})
            return {anchor}.stocks[{key!r}]({positional}{named})
        return {anchor}.dispatchers[{key!r}](({positional}), {{{items}}})
    return dispatcher
"""


@torch.compiler.assume_constant_result
def note_compiled(key: str) -> bool:
    """Runs while dynamo traces and leaves nothing in the graph. A counter would make it recompile at every step."""
    compiled.add(key)
    for tell in on_compiled:
        tell(dispatchers[key].patched)
    return True


def can_patch(function: object) -> bool:
    special = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return isinstance(function, types.FunctionType) and not function.__code__.co_flags & special


def _dispatcher_code(code: types.CodeType, key: str) -> types.CodeType:
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    named = [next(names) for _ in range(code.co_kwonlyargcount)]
    rest = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    extra = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = [*positional, *(rest or ["*"] * bool(named)), *named, *extra]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    source = _DISPATCHER.format(
        anchor=ANCHOR,
        key=key,
        free=", ".join(code.co_freevars),  # Code must have as many free variables as its function has cells.
        keep_free=f"nonlocal {', '.join(code.co_freevars)}" if code.co_freevars else "",
        parameters=", ".join(parameters),
        positional="".join(f"{name}, " for name in positional + rest),
        named=", ".join([f"{name}={name}" for name in named] + extra),
        items=", ".join([f"{name!r}: {name}" for name in named] + extra),
    )
    namespace: dict[str, Any] = {}
    # Dynamo decides by file and line which sizes are dynamic, so no two dispatchers may share them.
    filename = f"{DISPATCHER_FILE} {key.rpartition('@')[0]}>"
    exec(compile(source, filename, "exec"), namespace)
    return namespace["enclosing"](*code.co_freevars).__code__.replace(co_name=code.co_name)


def install(
    function: types.FunctionType, module: str, name: str, is_method: bool, patterns: Sequence[Pattern]
) -> PatchedFunction:
    if function in PATCHED:
        return PATCHED[function]
    stock = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    stock.__kwdefaults__ = function.__kwdefaults__
    # From Python 3.14 reading `__annotations__` evaluates them, which may fail. This list then names `__annotate__`.
    for attribute in functools.WRAPPER_ASSIGNMENTS:
        setattr(stock, attribute, getattr(function, attribute))
    stock.__dict__.update(function.__dict__)
    key = f"{module}.{name}@{id(function):x}"
    stocks[key] = stock
    PATCHED[function] = patched = PatchedFunction(module, name, function, stock, is_method)
    DISPATCHERS[patched] = dispatchers[key] = Dispatcher(patched, patterns)
    function.__globals__[ANCHOR] = sys.modules[__name__]
    vars(function)["__wrapped__"] = stock
    function.__code__ = _dispatcher_code(function.__code__, key)
    # After a graph break dynamo compiles each frame that it meets, but none of torch's own.
    for code in (function.__code__,) * patched.site.is_torch + DISPATCHING:
        _torch.skip_frames(code)
    return patched


def bind(patched: PatchedFunction, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments that the dispatcher would get if the function were called with these."""
    function = patched.function
    echo = types.FunctionType(function.__code__, _ECHO, None, function.__defaults__, function.__closure__)
    echo.__kwdefaults__ = function.__kwdefaults__
    return echo(*args, **kwargs)


def restore_all() -> None:
    for patched in PATCHED.values():
        function, stock = patched.function, patched.stock
        function.__code__ = stock.__code__
        del vars(function)["__wrapped__"]
        if hasattr(stock, "__wrapped__"):
            vars(function)["__wrapped__"] = stock.__wrapped__
        function.__globals__.pop(ANCHOR, None)
    for table in (PATCHED, DISPATCHERS, dispatchers, stocks, compiled):
        table.clear()
