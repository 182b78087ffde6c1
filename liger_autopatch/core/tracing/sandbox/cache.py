"""The KV cache that a body makes by default. A layer's first write to it gives the same values back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.tracing.graph import Path
from liger_autopatch.core.tracing.probe import Store
from liger_autopatch.core.tracing.sizes import Abort
from .library import has_base, is_transformers
from .proxies import Source
from .recorder import trace_of
from .symbolic import Dim, Size

if TYPE_CHECKING:
    from .watcher import Sandbox

Answer: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, ...]]  # from new keys and values, those for attention
_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class Collector:
    """Takes the place of a cache's `update`. It keeps the keys and values, or else leaves them to `answer`."""

    def __init__(self, answer: Answer | None = None) -> None:
        self.answer, self.stored = answer, list[Tensor]()

    def __call__(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        if self.answer is not None:
            return self.answer(keys, values)
        self.stored = [keys.contiguous(), values.contiguous()]
        return tuple(self.stored)


def blank(cache: object, answer: Answer | None = None) -> Any:
    """A cache of the same class that passes the same guards, and whose `update` is a Collector."""
    empty = object.__new__(type(cache))
    vars(empty)["update"] = Collector(answer)
    return empty


def is_cache(value: object) -> bool:
    return has_base(value, "Cache") or type(value).__name__.endswith("Cache")


def refusal(cache: object) -> Abort:
    return Abort(f"it is given a {type(cache).__name__} that it does more with than fill (pass use_cache=False)")


def is_dynamic(cache: object) -> bool:
    return type(cache) is getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)


def _is_vacant(cache: Any, index: int) -> bool:
    state = vars(cache)
    if "update" in state:
        return isinstance(state["update"], Collector)
    layer = state["layers"][index] if index < len(state["layers"]) else state["layer_class_to_replicate"]()
    is_stock = type(layer).__name__ in _GROWING_LAYERS and is_transformers(layer.update.__func__)
    return is_stock and is_transformers(type(cache).update) and layer.keys is None and not state["offloading"]


def admit_index(sandbox: Sandbox, value: int, expression: str, path: Path) -> Size:
    """A layer's index is guarded by its value only if the code looks at that, so that all layers can share a plan."""
    checks, symbols = sandbox.checks, sandbox.recorder.symbols
    name = checks.bind(expression)
    checks.require(f"type({name}) is int")
    symbols.real[name], sandbox.recorder.has_index = value, True
    return Size(symbols, Dim(value, name), None, path)


def update(sandbox: Sandbox, source: Source, *args: Any, **kwargs: object) -> tuple[object, ...]:
    checks, recorder = sandbox.checks, sandbox.recorder
    given = args[2] if len(args) > 2 else None
    place = given.path if type(given) is Size else given if type(given) is int else None
    if place is None or recorder.store is not None or sandbox.cache_key is None:
        raise refusal(source.value)
    index = args[2].dim if type(given) is Size else Dim.constant(args[2])
    try:
        is_vacant = _is_vacant(source.value, index.size)
    except (LookupError, AttributeError, TypeError):
        raise refusal(source.value) from None
    if not checks.require(f"{checks.constant(_is_vacant)}({source.variable}, {index.formula})", is_vacant):
        raise Abort("its KV cache holds earlier tokens, or is of a special kind")
    recorder.has_steps &= bool(recorder.owner)
    with _torch.disable_torch_function():
        copies: list[Any] = [
            recorder.add("clone", Tensor.clone, x.clone(memory_format=torch.contiguous_format), (x,), {})
            for x in args[:2]
        ]
    for copy in copies:
        trace_of(copy).alias_of = "its KV cache"
    recorder.store = Store(place, [trace_of(x).node for x in copies])
    return tuple(copies)
