"""Records a layer's write to an empty `DynamicCache`, which returns copies of the keys and values that it is given."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from .library import has_base, is_transformers
from .proxies import GuardSource
from .recording import Abort, CacheWrite
from .sandbox import Sandbox
from .sizes import Dim, Size
from .traces import trace_of

Answer: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, ...]]  # It returns attention's keys and values.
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


def update(sandbox: Sandbox, source: GuardSource, *args: Any, **kwargs: object) -> tuple[object, ...]:
    guards, recorder = sandbox.guards, sandbox.recorder
    given = args[2] if len(args) > 2 else None
    place = given.path if type(given) is Size else given if type(given) is int else None
    if place is None or recorder.store is not None or sandbox.cache_key is None:
        raise refusal(source.value)
    index = args[2].dim if type(given) is Size else Dim.constant(args[2])
    try:
        is_vacant = _is_vacant(source.value, index.size)
    except (LookupError, AttributeError, TypeError):
        raise refusal(source.value) from None
    if not guards.require(f"{guards.constant(_is_vacant)}({source.variable}, {index.formula})", is_vacant):
        raise Abort("its KV cache holds earlier tokens, or is of a special kind")
    recorder.has_steps &= bool(recorder.owner)
    with _torch.disable_torch_function():
        copies: list[Any] = [
            recorder.add("clone", Tensor.clone, x.clone(memory_format=torch.contiguous_format), (x,), {})
            for x in args[:2]
        ]
    for copy in copies:
        trace_of(copy).alias_of = "its KV cache"
    recorder.store = CacheWrite(place, [trace_of(x).node for x in copies])
    return tuple(copies)
