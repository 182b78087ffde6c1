"""What sandboxed code holds in place of an object from outside. Each use of one goes to the sandbox."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from torch import Tensor

from liger_autopatch.core import _torch
from .graph import Path
from .recording import Abort


class ProxyHandler(abc.ABC):
    @abc.abstractmethod
    def read(self, source: GuardSource, name: str) -> object:
        """The code reads an attribute of a proxy."""

    @abc.abstractmethod
    def call(self, source: GuardSource, args: tuple, kwargs: dict) -> object:
        """The code calls a proxy."""

    @abc.abstractmethod
    def operate(self, source: GuardSource, method: str, args: tuple) -> object:
        """The code applies an operator, such as `in` or `[]`, to a proxy."""


@dataclass(eq=False)
class GuardSource:
    """An object from outside the sandbox, and how the guards reach it."""

    handler: ProxyHandler
    value: object
    variable: str
    label: str  # its name in messages
    path: Path | None = None  # the path from the recorded module, for a submodule or an attribute of one
    stand_in: object = None
    attributes: dict[str, object] = field(default_factory=dict)  # the attributes read so far
    lazy: dict[str, Callable[[], object]] = field(default_factory=dict)  # Each makes an attribute when it is read.
    function: Callable[..., object] | None = None  # a function's copy that runs in the sandbox


def source_of(value: object) -> GuardSource | None:
    return object.__getattribute__(value, "_source") if type(value) in (Proxy, StandIn, Opaque) else None


def _refuse_write(self: object, name: str, *_: object) -> NoReturn:
    source = object.__getattribute__(self, "_source")
    raise Abort(f"it writes to {source.label}.{name}")


class Proxy:
    __slots__ = ("_source",)
    __setattr__ = __delattr__ = _refuse_write

    def __init__(self, source: GuardSource) -> None:
        object.__setattr__(self, "_source", source)

    def __getattribute__(self, name: str) -> object:
        source = object.__getattribute__(self, "_source")
        return source.handler.read(source, name)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        source = object.__getattribute__(self, "_source")
        return source.handler.call(source, args, kwargs)

    def __hash__(self) -> int:
        return id(self)


def _operator(method: str) -> Callable[..., object]:
    def forward(self: Proxy, *args: object) -> object:
        source = object.__getattribute__(self, "_source")
        return source.handler.operate(source, method, args)

    return forward


for _name in "getitem setitem delitem iter next len contains bool eq enter exit repr".split():
    setattr(Proxy, f"__{_name}__", _operator(f"__{_name}__"))


class Opaque(Proxy):
    """Stands for a tensor or a number too, so arithmetic on it must not fail with an error that the code can catch."""

    __slots__ = ()


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()
for _name in (*_BINARY, *(f"r{x}" for x in _BINARY), *"neg pos abs invert lt le gt ge int float index".split()):
    setattr(Opaque, f"__{_name}__", _operator(f"__{_name}__"))


class StandIn(Tensor):
    """Zeros in place of an argument, a parameter or a buffer."""

    __torch_function__ = _torch.no_torch_function
    __setattr__ = __delattr__ = _refuse_write

    def __getattr__(self, name: str) -> object:
        source = self.__dict__["_source"]
        return source.handler.read(source, name)
