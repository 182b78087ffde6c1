"""One layer's part in a graph: its guards, and its Python, which runs on static buffers and with fused kernels."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from liger_autopatch.core.dispatch import exposure
from liger_autopatch.core.dispatch.children import patched_forward
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern
from liger_autopatch.core.dispatch.scope import DECODING_GRAPH, Args, Kwargs, running
from liger_autopatch.core.runtime import Declined, Unsupported, matmul_dtype, require_launchable
from liger_autopatch.core.tracing import decoding_cache
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.integrations.caches import Cache
from liger_autopatch.layer.eager import CallModes
from liger_autopatch.layer.pattern import LayerFinder
from liger_autopatch.layer.plan import LayerPlan, NoPlan
from liger_autopatch.ops.attention import decoding as attention
from liger_autopatch.ops.attention.flash_pattern import FlashFinder
from liger_autopatch.ops.attention.pattern import AttentionFinder
from liger_autopatch.ops.common.splitting import COUNTERS
from liger_autopatch.ops.linear.children import as_linear, project
from ..pool import Pool
from . import cache as caching
from .cache import EntryForm, KeysForm
from .forms import CallForm, TensorForm, tensor_forms
from .recording import DecodingSpec
from .static_keys import StaticKeys, capacity_for


class LayerCode(NamedTuple):
    """What the layers that share a `forward` have in common."""

    patched: PatchedFunction
    health: Health
    finder: LayerFinder  # It has the plans for decoding steps alone.
    attention: Pattern
    specs: dict[LayerPlan, DecodingSpec]


class StepForm(NamedTuple):
    """All that a layer's graph depends on, besides the layer's own state."""

    call: CallForm
    place: int | None  # the layer's index in the cache
    entry: EntryForm | None
    entries: int
    modes: CallModes


def _project_alone(args: Args) -> Tensor | None:
    """Serves a linear layer whose weight stock would first cast or dequantise."""
    module, x = args[:2]
    layer = as_linear(module, x) if type(x) is Tensor else None
    if layer is None or (layer.projection.weight is not None and layer.projection.weight.dtype == matmul_dtype(x)):
        return None
    try:
        return project(x, [layer])[0]
    except Unsupported:
        return None


def serve_linear_layers(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, nn.Linear):
            running.scope.override(patched_forward(module), module, _project_alone)


class Member:
    """Raises Declined if no graph can serve the layer. It holds no reference to the layer, nor to a cache."""

    def __init__(self, code: LayerCode, layer: nn.Module, form: StepForm, cache: Cache, pool: Pool) -> None:
        self.code, self.layer, self.form, self.pool = code, weakref.ref(layer), form, pool
        call, given = form.call, form.call.tensors()
        with torch.inference_mode(False):
            self.hidden = pool.buffer("hidden", call.shape, call.dtype).tensor
            self.inputs = {x: self._buffer("argument", x) for x in given}
            self.states = [self._buffer("state", x) for x in tensor_forms(form.entry and form.entry.attributes)]
            self.counters = pool.buffer("counters", (COUNTERS,), torch.int32).tensor
        entry = form.entry and caching.stand_in(form.entry, self.states)
        masks = [buffer for x, buffer in self.inputs.items() if x.is_mask]
        own = decoding_cache.OwnEntry(-1 if form.place is None else form.place, form.entries, entry, masks, self.states)
        self.cache = decoding_cache.stand_in(type(cache), own)
        self._args, self._kwargs = call.arguments({x.slot: buffer for x, buffer in self.inputs.items()}, self.cache)

        if isinstance(plan := self._find_plan(layer), NoPlan):
            raise Declined(plan.reason)
        self.plan = plan
        if plan not in code.specs:
            code.specs[plan] = DecodingSpec(plan.recording, layer, [False, *[x.is_mask for x in given]])
        self.spec = spec = code.specs[plan]
        if spec.refusal is not None:
            raise Declined(spec.refusal)
        if (spec.attention is None) != (form.entry is None or form.entry.keys is None):
            raise Declined("it has cached keys without attending to them, or the reverse")
        self.mask = None if spec.mask is None else given[spec.mask - 1]
        self.static_keys: StaticKeys | None = None
        if spec.expands_keys:
            with torch.inference_mode(False):
                self.static_keys = StaticKeys(pool, self._cached, capacity_for(cache.layers[form.place]))
        self._placement, self._window = spec.placement(layer), self._window_of(cache)

    def _window_of(self, cache: Cache) -> int | None:
        """The most keys that the layer's entry gives its attention. Flash attention's mask has no window."""
        return None if self.spec.attention is None else getattr(cache.layers[self.form.place], "sliding_window", None)

    @property
    def _cached(self) -> KeysForm:
        assert self.form.entry is not None and self.form.entry.keys is not None
        return self.form.entry.keys

    def _buffer(self, role: str, form: TensorForm) -> Tensor:
        return self.pool.buffer((role, form.slot), form.shape, form.dtype).tensor

    def _find_plan(self, layer: nn.Module) -> LayerPlan | NoPlan:
        return self.code.finder.plans.find((layer, self.hidden, *self._args), self._kwargs)

    def fits(self, cache: Cache) -> bool:
        """Whether any static keys have the length bucket that this cache needs."""
        return self.static_keys is None or self.static_keys.capacity == capacity_for(cache.layers[self.form.place])

    def holds(self, cache: Cache) -> bool:
        """Whether the layer would still do what the graph does."""
        layer = self.layer()
        if layer is None or self._find_plan(layer) is not self.plan or self.spec.placement(layer) != self._placement:
            return False
        if self._window is not None and self._window_of(cache) != self._window:
            return False
        return self.code.health.failure is None and caching.has_stock_code(cache, self.form.place)

    def memory(self) -> list[UntypedStorage]:
        """The memory that the layer's weights have now."""
        layer = self.layer()
        return [] if layer is None else self.spec.memory(layer)

    def run(self, hidden: Tensor, table: Tensor) -> object:
        """Runs the layer's Python. `table` will hold the `TableRow` for its attention."""
        patched, finder, layer = self.code.patched, self.code.finder, self.layer()
        assert layer is not None
        args = layer, hidden, *self._args
        with self.form.modes.entered(with_gradients=False):
            scope = running.scope
            DECODING_GRAPH.set(self.counters)
            exposure.IS_IN_GRAPH.set(True)
            serve_linear_layers(layer.modules())
            if self.spec.attention is not None:
                scope.override(self.spec.attention, None, functools.partial(self._attend, table), takes_keywords=True)
            planned = finder.planned(self.plan, args, self._kwargs)
            try:
                vars(self.cache)["update"] = functools.partial(self._update, table)
                return planned.call(patched, args, self._kwargs) if planned else patched.stock(*args, **self._kwargs)
            finally:
                del vars(self.cache)["update"]
                scope.overrides.clear()

    def _update(self, table: Tensor, keys: Tensor, values: Tensor, *_: object, **__: object) -> Sequence[Tensor]:
        """Takes the place of the cache's `update`. Without static keys, attention's kernel does the appending."""
        cached, is_autocast = self._cached, self.form.modes.autocast[2]
        pairs = (cached.key_dtype, keys.dtype), (cached.value_dtype, values.dtype)
        are_held = all(held == new or (is_autocast and held == torch.float32) for held, new in pairs)
        if not are_held or (keys.shape[:2], keys.shape[3], values.shape[3]) != cached[:3]:
            raise Declined("its new keys and values differ from the cached ones in dtype or shape")
        return (keys, values) if self.static_keys is None else self.static_keys.with_new(keys, values, table)

    def _attend(self, row: Tensor, args: Args, kwargs: Kwargs) -> tuple[Tensor, None]:
        assert self.spec.attention is not None
        dispatcher = DISPATCHERS[self.spec.attention]
        (module, q, k, v), mask = args[:4], self.mask
        flash = next((x for x in dispatcher.claims(None) if isinstance(x, FlashFinder)), None)
        if flash is not None:
            options, sinks = flash.decoding_step(args, kwargs, self._window)
        else:
            finder = dispatcher.finder(self.code.attention)
            assert isinstance(finder, AttentionFinder)
            formula = finder.formula_of(args, kwargs)
            options = formula.options
            sinks = None if formula.sinks is None else follow(module, formula.sinks).flatten().contiguous()
        if options.dropout:
            raise Declined("its attention has dropout, which must draw stock's random numbers")
        require_launchable(q, k, v)
        if mask is not None and any(size not in (1, full) for size, full in zip(mask.shape, q.shape[:3], strict=False)):
            raise Declined("its mask was built for other queries")
        dtypes = None if self.static_keys else (self._cached.key_dtype, self._cached.value_dtype)
        table = attention.Table(row, dtypes, *((None, False) if mask is None else (mask.dtype, mask.shape[1] > 1)))
        return attention.run(options, q, k, v, sinks, table, self.counters), None
