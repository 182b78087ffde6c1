"""Reads from a layer's recording which tensors go in and out, and which of their dimensions count tokens."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from typing_extensions import Self

from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing import kv_cache, quantised
from liger_autopatch.core.tracing.graph import Node, Path
from liger_autopatch.core.tracing.library import stock_of
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.recording import CacheEntry, Recording
from liger_autopatch.core.trees import leaves_of, map_tensors, tensors_in
from liger_autopatch.integrations import caches
from liger_autopatch.integrations.attention import is_sdpa
from liger_autopatch.integrations.flash import is_flash
from .biases import MAKES_BIAS, is_only_a_bias, makes_bias
from .plan import LayerPlan
from .program import returns_what_it_reads
from .tokens import MixesTokens, read_by_attention, require_tokens_apart

_TABLES = ("__dict__", "_modules", "_parameters", "_buffers")
_specs: weakref.WeakKeyDictionary[LayerPlan, dict] = weakref.WeakKeyDictionary()


class LayerSpec:
    """Raises Declined if layers with this plan cannot run on other tensors. It holds no reference to `layer`.

    With `lends_keys`, attention's keys and values are outputs too, for the run on the padding (see `borrowed_keys`).
    """

    def __init__(self, recording: Recording, layer: nn.Module, lends_keys: bool) -> None:
        if makes_bias(recording):
            raise Declined(MAKES_BIAS)
        if returns_what_it_reads(recording):
            raise Declined("it returns a tensor that it has gone on to compute with")
        if recording.written is not None:
            raise Declined(f"it writes to {recording.written}")
        nodes = recording.nodes
        self.attentions = attentions = [node for node in nodes if node.op == "attention"]
        for function in (stock_of(node.target) for node in attentions):
            if not (is_sdpa(function) or is_flash(function)) and function.__name__ != "eager_attention_forward":
                raise Declined(f"its attention is {function.__name__}, which may wait for the GPU")
        # Given a layer, these return the tensors of its own that it reads, and its quantised modules.
        self.weights = reader_of([node.target for node in nodes if node.op == "parameter"], layer)
        self.quantised = reader_of([node.target for node in nodes if node.op == quantised.OP], layer)
        self.cache_key, self.store = recording.cache_key, recording.store
        if self.store is not None and not self.store.entries:
            raise Declined("it marks an entry of its KV cache without filling one")
        rates = [node.kwargs.get("dropout", len(node.args) > 5) for node in attentions]
        self.may_drop = any(rates) or any(map(is_active_dropout, nodes))

        inputs = [node for node in nodes if node.op == "input"]
        outputs = [leaf for leaf in leaves_of(recording.output) if isinstance(leaf, Node)]
        self.is_bias = [is_only_a_bias(node, nodes) for node in inputs]
        biases = [node for node, is_bias in zip(inputs, self.is_bias, strict=True) if is_bias]
        # It returns these biases as they are. The key counts the result's tensors, and the value the inputs.
        self.passed_on = {at: inputs.index(node) for at, node in enumerate(outputs) if node in biases}
        outputs = [node for node in outputs if node not in biases]
        if not outputs or 0 in self.passed_on or any(node.op in ("input", "parameter") for node in outputs):
            raise Declined("it returns one of its arguments or weights")
        self.results = len(outputs)  # Any outputs after these are keys and values.
        outputs += self.store.values if self.store else ()
        self.lends_keys = lends_keys
        outputs += [x for node in attentions for x in read_by_attention(node)[2:4] if lends_keys]
        read = {x for node in nodes if node.op != "attention" for x in node.inputs}
        read.update(x for node in attentions for x in leaves_of(read_by_attention(node)) if isinstance(x, Node))
        self.is_read = [node in read for node in inputs]
        if not self.is_read[0]:
            raise Declined("it does not read its hidden states")

        masks = {mask for node in attentions if isinstance(mask := read_by_attention(node)[4], Node)}
        if any(x in masks and x.value.ndim == 2 for node in nodes if node.op != "attention" for x in node.inputs):
            raise Declined("it reads flash attention's mask outside attention")
        self.is_mask = [node in masks for node in inputs]
        self.input_values, self.output_values = ([node.value for node in x] for x in (inputs, outputs))
        self.input_dims: list[list[int]] = [[] for _ in inputs]  # each input's token dimensions
        self.output_dims: list[int | None] = [None] * len(outputs)
        self.why_mixing: str | None = None  # It is set if tokens may interact outside attention and scans.
        try:
            tokens = require_tokens_apart(recording, layer)
            for node in inputs:
                if node in read and node not in masks and node not in biases:
                    tokens.own_dim(node.value)
            self.output_dims = [tokens.own_dim(node.value) for node in outputs]
            self.input_dims = [tokens.dims(node.value) for node in inputs]
        except MixesTokens as reason:
            self.why_mixing = str(reason)

    @classmethod
    def of(cls, plan: LayerPlan, layer: nn.Module, lends_keys: bool = False) -> Self:
        """The spec, or the reason why there is none, is cached for all the layers that have this plan."""
        known, key = _specs.get(plan) or _specs.setdefault(plan, {}), (cls, lends_keys)
        if key not in known:
            try:
                known[key] = cls(plan.recording, layer, lends_keys)
            except Declined as reason:
                known[key] = str(reason)
        if isinstance(spec := known[key], str):
            raise Declined(spec)
        return spec

    def cache_in(self, args: Args, kwargs: Kwargs) -> Any:
        assert self.cache_key is not None
        return kwargs[self.cache_key] if isinstance(self.cache_key, str) else args[self.cache_key]

    def with_blank_cache(
        self, args: Args, kwargs: Kwargs, answer: kv_cache.Answer | None = None
    ) -> tuple[Args, Kwargs]:
        if (key := self.cache_key) is None:
            return args, kwargs
        blank = kv_cache.blank(self.cache_in(args, kwargs), answer)
        if isinstance(key, str):
            return args, {**kwargs, key: blank}
        return (*args[:key], blank, *args[key + 1 :]), kwargs

    def cache_index(self, layer: nn.Module) -> int:
        assert self.store is not None
        return _index_of(self.store.entries[0], layer)

    def cache_entries(self, cache: object, layer: nn.Module) -> list[tuple[caches.Cache, int]]:
        """Each `DynamicCache` that the layer fills, with the layer's index in it."""
        assert self.store is not None
        return [(kv_cache.part_of(cache, entry), _index_of(entry, layer)) for entry in self.store.entries]

    def fill_cache(self, cache: object, layer: nn.Module, *states: Tensor) -> list[Tensor]:
        """Writes what the layer would, given each entry's keys and values. Returns the cache's own tensors for them."""
        assert self.store is not None
        entries = enumerate(self.cache_entries(cache, layer))
        stored = [x for at, (part, index) in entries for x in caches.fill(part, index, *states[2 * at : 2 * at + 2])]
        for flag in self.store.flags:
            kv_cache.part_of(cache, flag)[_index_of(flag, layer)] = True
        return stored

    def own_results(self, result: object) -> list[Tensor]:
        """The tensors in a layer's result that it has computed."""
        return [x for at, x in enumerate(tensors_in(result)) if at not in self.passed_on]

    def with_results(self, like: object, own: Sequence[Tensor], inputs: Sequence[Tensor]) -> object:
        """Undoes `own_results`, for a result of the same form as `like`. `inputs` are all of the call's tensors."""
        supply, places = iter(own), itertools.count()
        passed_on = {at: inputs[source] for at, source in self.passed_on.items()}
        return map_tensors(like, lambda _: passed_on[at] if (at := next(places)) in passed_on else next(supply))


def _index_of(entry: CacheEntry, layer: nn.Module) -> int:
    return entry.place if isinstance(entry.place, int) else follow(layer, entry.place)


def is_active_dropout(node: Node) -> bool:
    return node.op.startswith("dropout") and bool(node.argument(1, "p", 0.5) and node.argument(2, "training", True))


def reader_of(paths: list[Path], layer: nn.Module) -> Callable[[nn.Module], list[Any]]:
    """Compiles one expression for all the paths. The guards keep each name in the same table in every layer."""

    def spell(path: Path) -> str:
        expression, owner = "layer", layer
        for name in path:
            table = next(x for x in _TABLES if isinstance(owner, nn.Module) and name in getattr(owner, x))
            expression, owner = f"{expression}.{table}[{name!r}]", getattr(owner, table)[name]
        return expression

    try:
        return eval(f"lambda layer: [{', '.join([spell(path) for path in paths])}]", {})
    except (TypeError, StopIteration):
        raise Declined("it reads a tensor that is not an attribute of one of its modules") from None
