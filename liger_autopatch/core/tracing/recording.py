"""The result of recording a call, and the exception that ends a recording early."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .graph import Mismatch, Node, Path


class Abort(BaseException):
    """Ends a recording, with the reason. It is not an `Exception`, so that the model's handlers let it through."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        if (log := aborts.get()) is not None:
            log.append(self)


# Each Abort is noted here as it is raised, since a bare `except` in the model's code can still swallow one.
aborts: contextvars.ContextVar[list[Abort] | None] = contextvars.ContextVar("aborts", default=None)


class FunctionCall(NamedTuple):
    """A call of a Python function inside a layer."""

    function: object
    owner: Path  # the submodule in which it ran
    arguments: list[Node | None]  # the positional arguments, with None for each non-tensor
    nodes: list[Node]  # the operations that it ran
    result: Node | None


class CacheEntry(NamedTuple):
    part: str | None  # the attribute of an encoder-decoder's cache that holds it, or None for the cache itself
    place: Path | int  # the layer's index in the cache, or the attribute that holds it


class CacheWrite(NamedTuple):
    """A layer's writes to its KV cache. A decoder layer with cross attention has two entries."""

    entries: list[CacheEntry]
    values: list[Node]  # each entry's keys and values
    flags: list[CacheEntry]  # the items that it sets to True


@dataclass
class Recording:
    nodes: list[Node]
    inputs: dict[int, Node]  # the tensor arguments, by position
    output: Any  # the result, with nodes for its tensors; None if a partial recording stopped early
    # These three are tracked only for patterns.
    reads_dtypes: bool = True
    reads_sizes: bool = True
    changes_autocast: bool = False
    # The rest are tracked only for layers.
    calls: Sequence[FunctionCall] = ()
    cache_key: int | str | None = None  # the argument that is a KV cache
    store: CacheWrite | None = None
    written: str | None = None  # a dict among the arguments through which layers share tensors
    encoder_length: int | None = None  # the stand-ins' length of an encoder's states, if it varies

    def users(self, node: Node) -> list[Node]:
        return [other for other in self.nodes if node in other.inputs]

    def only_output(self) -> Node:
        if not isinstance(self.output, Node):
            raise Mismatch("it does not return one tensor")
        return self.output
