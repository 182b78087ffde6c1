"""One call of a body, made on a flat row of real tokens, with its results put back in the batch's shape."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..batch.padding import RealTokens
from ..batch.separation import DOCUMENTS
from ..compat import caches
from ..compat.bodies import CACHE_NAMES, ROUTER_LOGITS, collected_outputs, pad_id
from ..compat.models import embeddings
from ..dispatch.children import symbol_of
from ..dispatch.plans import Proceed
from ..dispatch.scope import Args, Kwargs, Scope, running
from ..dispatch.symbol import SYMBOLS
from ..kernels.runtime import Declined
from ..ops.documents import from_starts
from ..tracing.graph import flatten, substitute
from .mixers import FlatRow

POOLED = "pooler_output"
REENTRANT = "its convolutions or scans need the batch's rows, which reentrant checkpointing would not give them again"
ONLY_MIXERS = "it builds no attention mask, and its convolutions or scans cannot be told the documents"
NO_MASK = "transformers' mask builders do not make its mask, so nothing would keep the documents apart"


class BodyCall(NamedTuple):
    body: nn.Module
    names: tuple[str, ...]  # of the positional parameters, after `self`
    arguments: Kwargs  # all of them, by name

    def run(self, proceed: Proceed) -> Any:
        others = dict(self.arguments)
        return proceed((self.body, *[others.pop(name) for name in self.names]), others)

    def changed(self, **arguments: object) -> BodyCall:
        return self._replace(arguments=self.arguments | arguments)

    def row_dims(self) -> dict[str, int]:
        """The arguments with a value for each position, and the dimension that counts their rows."""
        rows, length = self.arguments["attention_mask"].shape
        dims = {}
        for name, value in self.arguments.items():
            if isinstance(value, Tensor) and name == "position_ids" and 2 <= value.ndim <= 3:
                dims[name] = value.ndim - 2  # multimodal rope has several axes in front
                if value.shape[-2:] not in ((rows, length), (1, length)):
                    raise Declined(f"its position_ids have the shape {tuple(value.shape)}")
            elif isinstance(value, Tensor) and value.shape[:2] == (rows, length) and not name.startswith("encoder"):
                dims[name] = 0
            elif any(isinstance(leaf, Tensor) and leaf.ndim for leaf in _leaves(value)):
                raise Declined(f"it is given {name}, which is not one value for each token")
        return dims


class Positions(enum.Enum):
    """How a body numbers a row's tokens when it is given no positions."""

    COLUMN = enum.auto()  # by their place in the row, padding included
    COUNT = enum.auto()  # by the number of real tokens before them
    AFTER_PAD_ID = enum.auto()  # counting up from the padding token's id, over every token but that one
    TABLES = enum.auto()  # by their place in the row, which it looks up in an embedding whatever it is given


class Method(NamedTuple):
    """How a body has been proven to run flat."""

    positions: Positions
    has_cache: bool
    has_pooler: bool
    mixer_calls: int = 0  # that get the batch's rows
    separated: int = 0  # calls of scans and convolutions, if they are told the documents instead
    most_tokens: float = float("inf")  # its code takes another path, or runs off a table, on a longer row
    reads_last_position: bool = False  # as a rope does that is scaled by the batch's highest position


class Observer(Protocol):
    def note_gradient(self, grad: Tensor) -> None: ...
    def note_cache_use(self) -> None: ...


def _leaves(value: object) -> list[object]:
    return list(flatten(list(value.values()) if isinstance(value, Mapping) else value))


def _positions(call: BodyCall, tokens: RealTokens, rule: Positions) -> Tensor:
    if rule is Positions.COUNT:
        return tokens.gather(call.arguments["attention_mask"].long().cumsum(1) - 1)
    if rule is Positions.AFTER_PAD_ID:
        ids, pad = call.arguments.get("input_ids"), pad_id(call.body) or 0
        if ids is None:
            return tokens.columns() + (pad + 1)
        return tokens.gather((ids != pad).cumsum(1) * (ids != pad) + pad)
    return tokens.columns()


def _flat_arguments(call: BodyCall, tokens: RealTokens, method: Method) -> Kwargs:
    flat: Kwargs = {"attention_mask": None}
    for name, dim in call.row_dims().items():
        if name not in flat:
            value = call.arguments[name]
            flat[name] = tokens.gather(value.expand(*value.shape[:dim], *tokens.shape, *value.shape[dim + 2 :]), dim)
    if "position_ids" in call.names and "position_ids" not in flat:
        flat["position_ids"] = _positions(call, tokens, method.positions)
    if method.separated:
        flat[DOCUMENTS] = from_starts(tokens.documents.starts, 1, tokens.total)
    return flat


def look_up_places(tokens: RealTokens, args: Args) -> object:
    """The body looks up the flat row's places, plus an offset of its own. They become the places in each row."""
    table, places = args
    places = places - torch.arange(tokens.total, device=places.device) + tokens.columns()[0].to(places.device)
    return SYMBOLS[nn.Embedding.forward].stock(table, places)


def _offer_tables(scope: Scope, body: nn.Module, tokens: RealTokens) -> None:
    symbol, words = SYMBOLS[nn.Embedding.forward], embeddings(body, "input")
    for module in body.modules():
        if isinstance(module, nn.Embedding) and module is not words:
            scope.offer(symbol, module, functools.partial(look_up_places, tokens), is_binding=True)


def _offer_pooler(scope: Scope, pooler: nn.Module, pad: Callable[[Tensor], Tensor]) -> None:
    """A pooler gives one result for each row, so it runs on the batch's own shape."""
    symbol = symbol_of(pooler)
    if symbol is None:
        raise Declined("its pooler needs the batch's rows")
    scope.offer(symbol, pooler, lambda args: symbol.stock(args[0], pad(args[1]), *args[2:]), is_binding=True)


def _pad_on_use(cache: caches.Cache, windows: list[int | None], tokens: RealTokens, observer: Observer) -> None:
    """If the cache is used, it becomes stock's, with zeros for the skipped positions."""
    with_gradients = torch.is_grad_enabled()

    def pad(cache: caches.Cache) -> None:
        with torch.set_grad_enabled(with_gradients):
            caches.refill(cache, windows, lambda states: tokens.scatter(states[0].transpose(0, 1)).transpose(1, 2))
        observer.note_cache_use()

    caches.on_first_use(cache, pad)


def _pad(value: object, tokens: RealTokens, observer: Observer) -> object:
    """A result with one value for each token, as (1, tokens, ...) or (tokens, ...), in the batch's shape."""
    if not isinstance(value, Tensor):
        return value
    if value.shape[:2] == (1, tokens.total):
        return tokens.scatter(value.squeeze(0), observer.note_gradient)
    if value.shape[:1] == (tokens.total,):
        return tokens.scatter(value, observer.note_gradient, as_rows=True)
    raise Declined("it returns something that is not one value for each token")


def run_flat(call: BodyCall, proceed: Proceed, tokens: RealTokens, method: Method, observer: Observer) -> Any:
    """Declines if no mask kept the documents apart. While it is being proven or verified, any doubt is enough."""
    pad = functools.partial(_pad, tokens=tokens, observer=observer)
    routed = collected_outputs().get(ROUTER_LOGITS, [])
    earlier, outer = len(routed), running.scope
    flat, scope = call.changed(**_flat_arguments(call, tokens, method)), Scope(outer.kernels, outer)
    if method.has_cache:
        flat.arguments[next(name for name in CACHE_NAMES if name in call.names)] = cache = caches.new(call.body.config)
        windows = caches.lift_windows(cache)
    scope.documents = tokens.documents
    mask, with_gradients = call.arguments["attention_mask"], torch.is_grad_enabled()
    row = FlatRow(tokens.total, real=tokens, mask=mask, with_gradients=with_gradients, gives_rows=not method.separated)
    scope.separation, separated = row, running.separated.total()
    if method.mixer_calls and running.verifying is not None:
        row.attach_to_copy(call.body)
    if method.positions is Positions.TABLES:
        _offer_tables(scope, call.body, tokens)
    if method.has_pooler:
        _offer_pooler(scope, call.body.pooler, pad)  # type: ignore[arg-type]
    try:
        running.scope = scope
        result = flat.run(proceed)
        if row.problem is not None and running.verifying is not None:
            raise Declined(row.problem)
        if running.separated.total() - separated < method.separated:
            raise Declined("one of its scans or convolutions did not keep the documents apart")
        if not (row.masks or method.separated):
            raise Declined(ONLY_MIXERS if row.mixers else NO_MASK)
        if row.mixers < method.mixer_calls:
            raise Declined(REENTRANT)
    except BaseException:
        del routed[earlier:]
        raise
    finally:
        running.scope = outer
        scope.offers.clear()

    def restored(name: object, value: object) -> object:
        return value if name == POOLED else substitute(value, pad)

    if method.has_cache:
        _pad_on_use(cache, windows, tokens, observer)
    routed[earlier:] = substitute(routed[earlier:], pad)
    if not isinstance(result, dict):
        return tuple(restored(None, value) for value in result)
    for name, value in list(result.items()):
        result[name] = restored(name, value)
    return result
