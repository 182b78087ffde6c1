"""The cache that a layer gets while its decoding step is recorded or captured. It has the layer's own entry alone.

The recording has the call's real sizes, except for the number of keys. The code must not branch on that, so that
one graph serves many lengths. The layer may update its recurrent state in place.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from .kv_cache import is_dynamic
from .proxies import GuardSource
from .recording import Abort
from .sandbox import Sandbox
from .sizes import Dim, Size, dim_of
from .traces import Trace, mark, trace_of

OP = "cached"  # the name of the nodes for all the keys, and for all the values
READS_LENGTH = "it uses the length of its KV cache outside attention"
LENGTH_METHODS = ("get_seq_length", "get_query_offset", "get_mask_sizes")
_OTHER_ENTRY = "it uses another layer's part of the cache"


class OwnEntry:
    """Takes the place of the cache's list of layers."""

    def __init__(self, index: int, count: int, entry: object, masks: Sequence[Tensor], states: Sequence[Tensor]):
        self.index, self.count, self.entry, self.masks, self.states = index, count, entry, masks, states

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> object:
        return self.entry  # The plan's guards have checked that the index is the layer's own.


class KeyCount(NamedTuple):
    name: str  # its symbol
    dim: Dim


def stand_in(kind: type, layers: OwnEntry) -> object:
    cache: object = object.__new__(kind)
    vars(cache).update(layers=layers, offloading=False, layer_class_to_replicate=None)
    return cache


def own_entry(values: Iterable[object]) -> OwnEntry | None:
    """The entry of the stand-in cache among the values, if there is one."""
    found = (vars(value).get("layers") for value in values if is_dynamic(value))
    return next((layers for layers in found if type(layers) is OwnEntry), None)


def key_count(sandbox: Sandbox) -> KeyCount:
    symbols = sandbox.recorder.symbols
    name = next(iter(symbols.primes), None) or symbols.declare("(2)", 2, is_long=True)
    return KeyCount(name, symbols.product(symbols.primes[name]))


def _require_own(sandbox: Sandbox, layers: str, own: int, index: object) -> None:
    if not isinstance(index, (Size, int)):
        raise Abort(_OTHER_ENTRY)
    dim = dim_of(index)
    if not sandbox.guards.require(f"{layers}.index == {dim.formula}", dim.size == own):
        raise Abort(_OTHER_ENTRY)


def item(sandbox: Sandbox, source: GuardSource, index: object) -> object:
    assert isinstance(source.value, OwnEntry)
    _require_own(sandbox, source.variable, source.value.index, index)
    return sandbox.read(source, "entry")


def update(sandbox: Sandbox, source: GuardSource, keys: Tensor, values: Tensor, *args: object, **_: object) -> object:
    recorder, count = sandbox.recorder, key_count(sandbox).dim
    _require_own(sandbox, f"{source.variable}.layers", vars(source.value)["layers"].index, args[0] if args else None)
    recorder.has_steps &= bool(recorder.owner)

    def with_earlier(new: Tensor) -> Tensor:
        dims = (*trace_of(new).shape[:-2], count, trace_of(new).shape[-1])
        whole = torch.zeros((), dtype=new.dtype, device=new.device).expand([dim.size for dim in dims])
        mark(whole, Trace(recorder.add_node(OP, None, whole, (new,), {}), None, dims, "its KV cache"))
        return whole

    with _torch.disable_torch_function():
        return with_earlier(keys), with_earlier(values)


def require_no_branch_on_length(sandbox: Sandbox) -> None:
    name = key_count(sandbox).name
    if any(re.search(rf"\b{name}\b", condition) for condition in sandbox.recorder.symbols.compared):
        raise Abort(READS_LENGTH)
