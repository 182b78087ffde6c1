"""What sandboxed code holds in place of an object from outside. Each use of one goes to the sandbox."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.tracing.graph import Path
from liger_autopatch.core.tracing.sizes import Abort


class Watcher(Protocol):
    def read(self, source: Source, name: str) -> object: ...
    def call(self, source: Source, args: tuple, kwargs: dict) -> object: ...
    def operate(self, source: Source, method: str, args: tuple) -> object: ...


@dataclass(eq=False)
class Source:
    """An object from outside the sandbox, and how the guards reach it."""

    watcher: Watcher
    value: object
    variable: str
    label: str  # for reasons
    path: Path | None = None  # from the layer, if it is a descendant or belongs to one
    stand_in: object = None
    attributes: dict[str, object] = field(default_factory=dict)  # those read so far
    function: Callable[..., object] | None = None  # a function's copy that runs in the sandbox


def source_of(value: object) -> Source | None:
    return object.__getattribute__(value, "_source") if type(value) in (Proxy, StandIn) else None


def _refuse_write(self: object, name: str, *_: object) -> NoReturn:
    source = object.__getattribute__(self, "_source")
    raise Abort(f"it writes to {source.label}.{name}")


class Proxy:
    __slots__ = ("_source",)
    __setattr__ = __delattr__ = _refuse_write

    def __init__(self, source: Source) -> None:
        object.__setattr__(self, "_source", source)

    def __getattribute__(self, name: str) -> object:
        source = object.__getattribute__(self, "_source")
        return _read(source, name)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        source = object.__getattribute__(self, "_source")
        return source.watcher.call(source, args, kwargs)

    def __hash__(self) -> int:
        return id(self)


def _read(source: Source, name: str) -> object:
    return source.watcher.read(source, name)


def _operator(method: str) -> Callable[..., object]:
    def forward(self: Proxy, *args: object) -> object:
        source = object.__getattribute__(self, "_source")
        return source.watcher.operate(source, method, args)

    return forward


for _name in "getitem setitem delitem iter next len contains bool eq enter exit repr".split():
    setattr(Proxy, f"__{_name}__", _operator(f"__{_name}__"))


class StandIn(Tensor):
    """Zeros in place of an argument, a parameter or a buffer."""

    __torch_function__ = _torch.no_torch_function
    __setattr__ = __delattr__ = _refuse_write

    def __getattr__(self, name: str) -> object:
        return _read(self.__dict__["_source"], name)
