"""Copies a function so that it sees its globals, builtins, closure and defaults only through the sandbox."""

from __future__ import annotations

import builtins
import functools
import sys
import types
from collections.abc import Callable

from torch import Tensor

from .attributes import Super
from .library import stock_of
from .proxies import GuardSource, source_of
from .recording import Abort
from .sandbox import Sandbox
from .sizes import Size


class Globals(dict):
    """Python reads a global through `__missing__`, but writes it straight into the dict, where it does no harm."""

    def __init__(self, sandbox: Sandbox, real: dict[str, object]) -> None:
        super().__init__(__builtins__={"__import__": functools.partial(_import, sandbox)})
        self.sandbox, self.real = sandbox, real

    def __missing__(self, name: str) -> object:
        guards = self.sandbox.guards
        scope = guards.constant(self.real)
        if name in self.real:
            return self.sandbox.admit(self.real[name], f"{scope}[{name!r}]", name)
        guards.require(f"{name!r} in {scope}", False)
        if name in _REPLACED:
            return functools.partial(_REPLACED[name], self.sandbox)
        return self.sandbox.admit(vars(builtins)[name], f"{guards.constant(vars(builtins))}[{name!r}]", name)


def copy_function(sandbox: Sandbox, source: GuardSource, function: types.FunctionType) -> Callable[..., object]:
    guards, variable = sandbox.guards, source.variable
    guards.require_same(f"{variable}.__code__", function.__code__)
    if (stock := stock_of(function)) is not function:
        function, variable = stock, guards.bind(f"{variable}.__wrapped__")
        guards.require_same(f"{variable}.__code__", function.__code__)
    code, cells, functions = function.__code__, [], set()
    if function.__closure__:  # Such a function is not guarded by its identity.
        guards.require_same(f"{variable}.__globals__", function.__globals__)
    for index, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
        expression = f"{variable}.__closure__[{index}].cell_contents"
        try:
            contents = cell.cell_contents
        except ValueError:
            raise Abort(f"{code.co_name} has a variable {name} that is not set yet") from None
        if isinstance(contents, types.FunctionType):
            functions.add(name)
        if name == "__class__":  # Python's `super()` needs the class itself.
            guards.require_same(expression, contents)
            cells.append(types.CellType(contents))
        else:
            cells.append(sandbox.make_cell(sandbox.admit(contents, expression, name), name))
    sandbox.identity_tests.watch(code, frozenset(functions))
    scope = sandbox.globals.setdefault(id(function.__globals__), Globals(sandbox, function.__globals__))
    copy = types.FunctionType(code, scope, code.co_name, None, tuple(cells))
    label = f"a default argument of {code.co_name}"
    for defaults in ("__defaults__", "__kwdefaults__"):
        if (given := getattr(function, defaults)) is not None:
            setattr(copy, defaults, sandbox.admit(given, f"{variable}.{defaults}", label))
    return copy


def real(value: object) -> object:
    """The object behind a proxy. Use it only to ask about its type, which is guarded."""
    if type(value) is tuple:
        return tuple(map(real, value))
    if type(value) is functools.partial and value.func is _type:
        return type
    source = source_of(value)
    return value.dim.size if type(value) is Size else value if source is None else source.value


def _import(
    sandbox: Sandbox, name: str, scope: Globals, _locals: object, members: tuple[str, ...] | None, level: int
) -> object:
    if level:
        package = str(scope.real["__package__"]).rsplit(".", level - 1)[0]
        name = f"{package}.{name}" if name else package
    if name not in sys.modules:
        sandbox.guards.require(f"{name!r} in {sandbox.guards.constant(sys.modules)}", False)
        raise Abort(f"it imports {name}")
    name = name if members else name.partition(".")[0]
    return sandbox.admit(sys.modules[name], f"{sandbox.guards.constant(sys.modules)}[{name!r}]", name)


def _super(sandbox: Sandbox, *args: object) -> object:
    if not args:
        frame = sys._getframe(1)
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    source, after = source_of(args[1]), real(args[0])
    if source is None or not isinstance(after, type):
        raise Abort("it uses super() on an object that cannot be watched")
    return Super(sandbox, source, after)


def _type(sandbox: Sandbox, value: object) -> object:
    return sandbox.admit_constant(type(real(value)))


class _Identity:
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if type(other) is int:
            raise Abort("it compares an object's id with a number, which cannot be guarded")
        return self is other


def _id(sandbox: Sandbox, value: object) -> object:
    """A token that can be compared and be a key. The number itself would tie the plan to one layer."""
    if (source := source_of(value)) is None:
        raise Abort("it asks for the id of a value that is new in every call")
    if isinstance(source.value, Tensor):
        raise Abort("it asks for the id of a tensor, which stand-ins cannot tell")
    return sandbox.identities.setdefault(id(source.value), _Identity())


def _refusal(reason: str) -> Callable[..., object]:
    def refuse(*args: object, **kwargs: object) -> object:
        raise Abort(reason)

    return refuse


_REPLACED: dict[str, Callable[..., object]] = {
    "super": _super,
    "type": _type,
    "id": _id,
    "isinstance": lambda _, value, kinds: isinstance(real(value), real(kinds)),  # type: ignore[arg-type]
    "issubclass": lambda _, kind, kinds: issubclass(real(kind), real(kinds)),  # type: ignore[arg-type]
    "callable": lambda _, value: callable(real(value)),
    "print": _refusal("it prints"),
}
