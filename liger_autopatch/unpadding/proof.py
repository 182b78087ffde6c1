"""Proves that a body gives its real tokens the same values on a flat row as in a padded batch.

The body's twin runs a short padded batch, and then the same tokens flat. Each layer's result is compared and then
replaced by the padded run's, so that rounding cannot grow, nor a fault fade, on the way through a deep model.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..batch.padding import RealTokens
from ..compat import caches, unsharded
from ..compat.bodies import CACHE_NAMES, pad_id
from ..compat.models import embeddings
from ..dispatch.plans import Proceed
from ..dispatch.scope import Args, Scope, running
from ..kernels.runtime import Declined
from ..reporting import with_cause
from ..selection import Kernels
from ..tracing.graph import flatten
from ..tracing.probe import in_fresh_thread
from .flat import NO_MASK, POOLED, BodyCall, Method, Positions, run_flat
from .mixers import SCAN_KERNELS, mixers_in
from .modes import LengthTracer, Repeatable
from .twin import Twin

# Each row's real tokens. There are 23, a number that no other size is likely to be.
_RIGHT_PADDED = ((0, 7), (0, 13), (0, 3))
_PADDED_ON_BOTH_SIDES = ((0, 7), (7, 13), (2, 12))  # by its positions alone, the second row continues the first
_LENGTH = 13
_TOLERANCE = 1e-4  # for one token after one layer in fp32; rounding gives 1e-6, and a fault 1e-2 or more


class _Unobserved:
    def note_gradient(self, grad: Tensor) -> None:
        pass

    def note_cache_use(self) -> None:
        pass


UNOBSERVED = _Unobserved()


def _probe(call: BodyCall, twin: Twin, real: Tensor) -> BodyCall:
    """A short call like this one. Its values are its own, but for arguments whose meaning is not known."""
    arguments = {
        name: x.detach().cpu() if isinstance(x, Tensor) and not x.ndim else x for name, x in call.arguments.items()
    }
    for name, dim in call.row_dims().items():
        given = call.arguments[name]
        shape = (*given.shape[:dim], *real.shape, *given.shape[dim + 2 :])
        if name == "attention_mask":
            value = real.to(given.dtype)
        elif given.is_floating_point():
            value = twin.normal(*shape)
        elif name == "position_ids":  # a script's own may jump and start again
            value = torch.randint(2, 2 + _LENGTH, shape, generator=twin.generator)
        elif name == "input_ids":
            words = min(getattr(embeddings(twin.body, "input"), "num_embeddings", 100), 100)
            value = torch.randint(words, shape, generator=twin.generator)
            if (pad := pad_id(call.body)) is not None:  # padding is usually this token, and the text may hold it too
                value[0, 4] = value[0, 7:] = value[1, :5][~real[1, :5]] = pad
        else:
            values = given.detach().cpu().flatten()
            value = values[torch.randint(len(values), shape, generator=twin.generator)]
        arguments[name] = value.to(torch.float32 if given.is_floating_point() else given.dtype)
    return BodyCall(twin.body, call.names, arguments)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)


def _agree(ours: Tensor, stock: Tensor) -> bool:
    """Vectors along the last dimension, each by itself."""
    if ours.shape != stock.shape or not stock.is_floating_point():
        return torch.equal(ours, stock)
    return bool(((ours - stock).norm(dim=-1) <= _TOLERANCE * stock.norm(dim=-1)).all())


class _Comparison:
    def __init__(self, twin: Twin, call: BodyCall, proceed: Proceed, real: Tensor) -> None:
        self.twin, self.call, self.proceed, self.real = twin, call, proceed, real
        self.tokens = RealTokens.of(real, real.device)
        self.tracer: LengthTracer | None = None  # set for the flat runs
        self.results: list[object] = []  # of the layers, in the padded run
        self.expected: Iterator[object] = iter(())
        self.scopes: list[Scope] = []
        for layer in dict.fromkeys(_layers(twin.body)):
            layer.register_forward_pre_hook(self._enter_layer)
            layer.register_forward_hook(self._leave_layer)
        self.mixer_calls = 0  # in the padded run
        for mixer in mixers_in(twin.body):
            mixer.register_forward_pre_hook(self._count_mixer)

    def _count_mixer(self, mixer: nn.Module, args: Args) -> None:
        self.mixer_calls += self.tracer is None

    def _enter_layer(self, layer: nn.Module, args: Args) -> None:
        """Checkpointing repeats a layer outside the body's scope, so a layer must do without it."""
        self.scopes.append(running.scope)
        running.scope = Scope(running.scope.kernels)

    def _leave_layer(self, layer: nn.Module, args: Args, result: object) -> object:
        running.scope = self.scopes.pop()
        hidden = next(flatten(result), None)
        if self.tracer is None:
            is_per_token = isinstance(hidden, Tensor) and hidden.shape[:2] == self.real.shape
            self.results.append(self.tokens.gather(hidden) if is_per_token else None)  # type: ignore[arg-type]
            return None
        expected = next(self.expected, None)
        if not isinstance(hidden, Tensor) or not isinstance(expected, Tensor):
            return None
        if not _agree(hidden, expected):
            separation = running.scope.separation
            if separation is not None and (separation.problem or not separation.masks):
                raise Declined(separation.problem or NO_MASK)
            raise Declined(f"on one row, documents mix or positions are lost by the end of its {type(layer).__name__}")
        self.tracer.require_independent(hidden)
        hidden.copy_(expected)
        return None

    def _is_same(self, name: object, ours: Any, stock: Any) -> bool:
        if caches.is_cache(stock):
            layers = [[vars(layer) for layer in cache.layers] for cache in (ours, stock)]
            return type(ours) is type(stock) and self._is_same(name, *layers)
        if isinstance(stock, dict):
            return ours.keys() == stock.keys() and all(self._is_same(key, ours[key], stock[key]) for key in stock)
        if isinstance(stock, (tuple, list)):
            return len(ours) == len(stock) and all(self._is_same(name, *pair) for pair in zip(ours, stock, strict=True))
        if not isinstance(stock, Tensor):
            return bool(ours == stock)
        if ours.shape == stock.shape and name in ("keys", "values") and stock.ndim == 4:
            real = self.real[:, -stock.shape[2] :]
            return _agree(ours.transpose(1, 2)[real], stock.transpose(1, 2)[real])
        for real in (self.real, self.real.flatten()) if ours.shape == stock.shape else ():
            if stock.shape[: real.ndim] == real.shape:
                return _agree(ours[real], stock[real])
        return _agree(ours, stock)

    def run_padded(self) -> dict[object, Any]:
        before, held = self.twin.buffers(), self.twin.attributes()
        with Repeatable(self.twin):
            result = _by_name(self.call.run(self.proceed))
        changed = [not torch.equal(*pair) for pair in zip(before, self.twin.buffers(), strict=False)]
        if any(changed):
            names = [name for name, x in self.twin.body.named_buffers() if not self.twin.is_stand_in(x)]
            if not all(
                name.endswith("inv_freq") for name, is_changed in zip(names, changed, strict=False) if is_changed
            ):
                raise Declined("it keeps statistics of its tokens in a buffer, and those count the padding")
        for key, x in self.twin.attributes().items():
            if key not in held and (x.shape[:2] == self.real.shape or x.shape[:1] == (self.real.numel(),)):
                raise Declined("it leaves a value for each token on a module, where a script would find another shape")
        return result

    def run_flat(self, method: Method, stock: dict[object, Any]) -> Method:
        self.tracer = tracer = LengthTracer(self.twin, self.tokens.total)
        self.expected = iter(self.results)

        def proceed(args: Args, kwargs: dict[str, Any]) -> object:
            with tracer:
                result = self.proceed(args, kwargs)
            tracer.require_independent(next(iter(_by_name(result).values())))
            return result

        ours = _by_name(run_flat(self.call, proceed, self.tokens, method, UNOBSERVED))
        if ours.keys() != stock.keys():
            raise Declined("on one row, it returns other things")
        for name, value in stock.items():
            if not self._is_same(name, ours[name], value):
                raise Declined(f"on one row, its {name if isinstance(name, str) else 'output'} is not the same")
        return method._replace(most_tokens=tracer.most_tokens, reads_last_position=tracer.reads_last_position)


def _by_name(result: Any) -> dict[object, Any]:
    return dict(result.items() if isinstance(result, dict) else enumerate(result))


def _rules(call: BodyCall, is_right_padded: bool) -> list[Positions]:
    if "position_ids" not in call.names:
        return [Positions.COLUMN, Positions.TABLES]
    if call.arguments["position_ids"] is not None:
        return [Positions.COLUMN]
    rules = [Positions.COLUMN, *[Positions.COUNT] * (not is_right_padded)]
    return rules + [Positions.AFTER_PAD_ID] * (pad_id(call.body) is not None)


def _prove(call: BodyCall, proceed: Proceed, is_right_padded: bool, kernels: Kernels) -> Method:
    columns, twin = torch.arange(_LENGTH), Twin(call.body)
    spans = _RIGHT_PADDED if is_right_padded else _PADDED_ON_BOTH_SIDES
    real = torch.stack([(first <= columns) & (columns < end) for first, end in spans])
    comparison = _Comparison(twin, _probe(call, twin, real), proceed, real)
    stock = comparison.run_padded()
    has_cache, has_pooler = any(map(caches.is_cache, stock.values())), POOLED in stock
    if has_pooler and not is_right_padded:
        raise Declined("its pooler reads each row's first position, which is padding")
    if has_cache and set(CACHE_NAMES).isdisjoint(call.names):
        raise Declined("it returns a cache, and takes none")
    methods = [Method(rule, has_cache, has_pooler, comparison.mixer_calls) for rule in _rules(call, is_right_padded)]
    for method in methods if comparison.mixer_calls and not kernels.isdisjoint(SCAN_KERNELS) else ():
        with contextlib.suppress(Exception):
            running.separated.clear()
            proven = comparison.run_flat(method._replace(mixer_calls=0, separated=1), stock)
            if running.separated.keys() <= kernels:
                return proven._replace(separated=running.separated.total())
    failures = []
    for method in methods:
        try:
            return comparison.run_flat(method, stock)
        except Exception as failure:
            failures.append(failure)
    raise failures[0]


def _prove_apart(call: BodyCall, proceed: Proceed, is_right_padded: bool, kernels: Kernels) -> Method:
    running.verifying = []  # patched code runs stock, and is not counted
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([]))
        stack.callback(random.setstate, random.getstate())
        stack.enter_context(unsharded.without_collectives())
        return _prove(call, proceed, is_right_padded, kernels)


def prove(call: BodyCall, stock: Proceed, is_right_padded: bool) -> Method | str:
    """How calls like this one can run flat, or why they cannot."""
    try:
        return in_fresh_thread(functools.partial(_prove_apart, call, stock, is_right_padded, running.scope.kernels))
    except Declined as reason:
        return str(reason)
    except Exception as error:  # code unlike any that was foreseen must still train
        return with_cause("its trial on one row failed", error)
