"""Backward on real tokens. This is right whatever the script does with the padded positions.

A layer runs twice: on the needed tokens as usual, and on the spare ones without gradients. No token attends to a spare
one, so the second run only has to borrow the first run's keys and values. It is differentiated, by running it again,
only if a gradient other than zero reaches it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, recompute
from ..batch.mask import defer, recipe_of
from ..compat.bodies import ROUTER_LOGITS, collected_outputs, collecting
from ..dispatch.plans import Pattern, Replacement
from ..dispatch.scope import Args, Kwargs, Scope, running
from ..dispatch.symbol import Symbol
from ..kernels.runtime import Declined, Unsupported, require_eager
from ..layer.pattern import LayerFinder, LayerPattern
from ..layer.plan import LayerPlan, LayerPlans, is_layer
from ..ops.operation import differentiate
from ..ops.records import Gradient
from ..ops.unused import hide_from_hooks
from ..replay import ordinary
from ..replay.call import map_tensors, tensors_in
from ..reporting import harmless
from ..tracing.sandbox.cache import Collector
from .batch import PaddedBatch
from .flat import FlatForm, find_form, has_plan, prove_call, tensors_of, with_tensors

REST = 100  # After a gradient has reached its padding, a layer expects that for this many calls.
NO_BACKWARD = harmless("the script gets the padded positions, and there is no backward pass in which to skip them")
_ANY_TENSOR = torch.empty(0, device="meta")


class _Decision(NamedTuple):
    plan: LayerPlan
    form: FlatForm
    batch: PaddedBatch
    mask: Tensor  # attention's, for the batch's own shape
    is_eager: bool  # the spare tokens' run has gradients from the start
    random_state: int | None  # seeds that run's dropout


class _KeysFound(Exception):
    """Ends a run that was needed only for its keys and values."""


class _CacheUpdate(Collector):
    def __init__(self, update: Callable[[Tensor, Tensor], tuple[Tensor, ...]]) -> None:
        self.update = update

    def __call__(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        return self.update(keys, values)


def _stop_at_cache(keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
    raise _KeysFound(keys, values)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    generator = _generator(device)
    state = generator.get_state()
    try:
        generator.manual_seed(seed)
        yield
    finally:
        generator.set_state(state)


class _SpareRun:
    """The layer on the spare tokens. It holds the layer's settings of this moment, and none of its activations."""

    def __init__(self, splitter: Splitter, decision: _Decision, args: Args, kwargs: Kwargs) -> None:
        self.splitter, self.decision, self.layer = splitter, decision, args[0]
        self.modes, self.is_routed = ordinary.Modes.current(args[1].device.type), ROUTER_LOGITS in collected_outputs()
        self.count = len(decision.form.inputs)
        self.call = decision.form.with_blank_cache(*map_tensors((args, kwargs), lambda _: _ANY_TENSOR))

    def __call__(self, layer: nn.Module, tensors: Sequence[Tensor], with_gradients: bool) -> list[Tensor]:
        """`tensors` are the call's, and then the needed tokens' keys and values. Without those, it returns its own."""
        form, seed, attended = self.decision.form, self.decision.random_state, tensors[self.count :]
        args, kwargs = form.with_blank_cache(*with_tensors(*self.call, tensors))
        args, routed = (layer, *args[1:]), list[Tensor]()
        if not attended:
            form.cache_in(args, kwargs).update = _CacheUpdate(_stop_at_cache)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.modes.entered(with_gradients))
            stack.enter_context(collecting({ROUTER_LOGITS: routed if self.is_routed else None}))
            if seed is not None:
                stack.enter_context(_seeded(args[1].device, seed))
            running.scope.offer(form.attention_symbol(), None, functools.partial(self._attend, iter(attended)), True)
            try:
                return [*tensors_in([ordinary.run(self.splitter.symbol, args, kwargs)]), *routed]
            except _KeysFound as found:
                return list(found.args)

    def _attend(self, attended: Iterator[Tensor], args: Args, kwargs: Kwargs) -> tuple[Tensor, None]:
        """In the batch's own shape, since stock lets a query that sees no key attend to its whole row."""
        (module, q, k, v, _, *others), (_, form, batch, mask, *_) = args, self.decision
        q = batch.merge(q.new_zeros(()).expand(*q.shape[:2], len(batch.needed), q.shape[3]), q, 2)
        k, v = (batch.merge(next(attended), spare, 2) for spare in (k, v))
        outer, running.scope = running.scope, Scope(running.scope.kernels)
        try:
            output = form.attention_symbol()((module, q, k, v, mask, *others), kwargs)[0]  # type: ignore[index]
        finally:
            running.scope = outer
        return batch.split(output)[1], None

    def outputs(self, tensors: Sequence[Tensor], is_unread: bool = False) -> Sequence[Tensor]:
        if self.decision.is_eager or not torch.is_grad_enabled():
            return self(self.layer, tensors, torch.is_grad_enabled())
        return _OnDemand.apply(self, is_unread, len(tensors), *tensors, *self.decision.form.weights(self.layer))

    def gradients(
        self, layer: nn.Module, tensors: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Gradient]
    ) -> list[Gradient]:
        weights, (args, kwargs) = self.decision.form.weights(layer), with_tensors(*self.call, tensors)
        with self.modes.entered(with_gradients=True):
            if not has_plan(self.splitter.plans, self.decision.plan, (layer, *args[1:]), kwargs):
                raise RuntimeError(
                    f"A gradient has reached padded positions, so {self.splitter.symbol.name} has to run again, but "
                    "its hooks or its configuration have changed since its forward pass. Add -unpad to LIGER_KERNELS."
                )
        self.decision.batch.count_differentiated()
        self.splitter.resting[self.layer] = REST

        def run(*aliases: Tensor) -> list[Tensor]:
            replaced: dict[int, object] = dict(zip(map(id, weights), aliases[len(tensors) :], strict=True))
            return self(ordinary.twin_of(layer, replaced), aliases[: len(tensors)], True)

        return differentiate(run, [*tensors, *weights], needs, grads)


class _OnDemand(torch.autograd.Function):
    """Returns the weights' gradients through autograd, as DDP and FSDP expect, so ranks need not agree on a rerun."""

    @staticmethod
    def forward(ctx: Any, run: _SpareRun, is_unread: bool, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors[:count])
        ctx.set_materialize_grads(False)
        if is_unread:  # A checkpoint's recomputation ends as soon as the tensors are saved.
            return (tensors[0].new_empty(()),)
        ctx.run, ctx.layer = run, ordinary.twin_of(run.layer, {})
        ctx.is_leaf = [x.is_leaf for x in tensors if x.requires_grad]
        return tuple(run(run.layer, tensors[:count], False))

    @staticmethod
    def backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        found: list[Gradient] = [None] * len(needs)
        if any(grad is not None for grad in grads):
            found = ctx.run.gradients(ctx.layer, tensors, needs, grads)
        hide_from_hooks(ctx, ctx.is_leaf)
        if not _torch.is_graph_kept():  # the node lives for as long as the script keeps its loss
            ctx.run = ctx.layer = None
        return None, None, None, *found


def _batch_of(args: Args, kwargs: Kwargs) -> PaddedBatch | None:
    for value in (*args[2:], *kwargs.values()):
        if (recipe := recipe_of(value)) is not None and isinstance(batch := recipe.structure.padding, PaddedBatch):
            return batch
    return None


class Splitter(Replacement):
    """For all the layers that have one `forward`."""

    kernel = "unpad"
    includes = ("residual_norm", "shared_input")  # the calls that it makes get them

    def __init__(self, symbol: Symbol, pattern: Pattern, plans: LayerPlans) -> None:
        self.symbol, self.pattern, self.plans = symbol, pattern, plans
        self.resting: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

    def __len__(self) -> int:
        return 1

    def find(self, args: Args, kwargs: Kwargs) -> Splitter | None:
        batch = None if ordinary.inside.layer else _batch_of(args, kwargs)
        return self if batch is not None and batch.is_worth_splitting else None

    def call(self, symbol: Symbol, args: Args, kwargs: Kwargs) -> object:
        decision = recompute.decide_by(self, self._decide, args, kwargs)
        return ordinary.run(symbol, args, kwargs) if decision is None else self._run(decision, args, kwargs)

    def _decide(self, args: Args, kwargs: Kwargs) -> _Decision | None:
        """With dropout, the choice depends on neither gradients nor earlier steps, since the masks depend on it."""
        layer, batch, tensors = args[0], _batch_of(args, kwargs), tensors_of(args, kwargs)
        assert batch is not None
        try:
            require_eager()
            plan, form = find_form(self.plans, args, kwargs)
            form.attention_symbol()
            trains = torch.is_grad_enabled() and any(x.requires_grad for x in (*tensors, *form.weights(layer)))
            is_resting = trains and self._is_resting(layer)
            if not form.may_drop and (is_resting or not trains):
                raise Declined("a gradient reaches its padded positions" if trains else NO_BACKWARD)
            if form.store is not None and recompute.current_region() is not None:
                raise Declined("it is checkpointed with a KV cache, which a recomputation writes to again")
            prove_call(self.symbol, self.plans, plan, batch, args, kwargs, len(batch.needed), len(batch.spare))
        except Unsupported as reason:
            batch.reason = str(reason)
            return None
        if trains and not is_resting:
            batch.count_skipped(in_forward=False)
        mask = tensors[form.is_mask.index(True)]
        recipe = recipe_of(mask)
        assert recipe is not None
        mask = defer(recipe._replace(structure=recipe.structure._replace(is_unpadded=True)), mask.dtype)
        seed = zlib.crc32(_generator(args[1].device).get_state().numpy().data) if form.may_drop else None
        return _Decision(plan, form, batch, mask, is_resting, seed)

    def _is_resting(self, layer: nn.Module) -> bool:
        """The two ways round differently, so a run that must repeat its bits never changes between them."""
        left = self.resting.pop(layer, 0)
        if left > 1:
            self.resting[layer] = left - 1
        return left > 0 and not torch.are_deterministic_algorithms_enabled()

    def _run(self, decision: _Decision, args: Args, kwargs: Kwargs) -> object:
        form, batch, run = decision.form, decision.batch, _SpareRun(self, decision, args, kwargs)
        tensors = tensors_of(args, kwargs)
        tensors[form.is_mask.index(True)] = decision.mask  # an offloaded mask comes back as an ordinary tensor
        needed, spare = form.parts(tensors, batch, with_spare=True)

        def merge(first: Tensor, second: Tensor, dim: int = 1) -> Tensor:
            return batch.merge(first, second if first.requires_grad else second.detach(), dim, not decision.is_eager)

        def update_cache(*states: Tensor) -> tuple[Tensor, ...]:
            """Attention reads the cache's own tensors, so that they get the gradient that they get in stock."""
            whole = [merge(*pair, 2) for pair in zip(states, run.outputs(spare), strict=True)]
            stored = form.cache_in(args, kwargs).update(*whole, form.cache_index(args[0]))
            return tuple(batch.take(x, 2) for x in stored)

        flat_args, flat_kwargs = form.with_blank_cache(*with_tensors(args, kwargs, needed))
        if form.store is not None:
            form.cache_in(flat_args, flat_kwargs).update = _CacheUpdate(update_cache)
        attended: list[Tensor] = []
        routed = collected_outputs().get(ROUTER_LOGITS, [])
        earlier, outer = len(routed), running.scope
        try:
            running.scope = Scope(outer.kernels, outer)
            running.scope.offer(form.attention_symbol(), None, lambda given, _: attended.extend(given[2:4]), True)
            result = ordinary.run(self.symbol, flat_args, flat_kwargs)
        finally:
            running.scope = outer
        others = iter(recompute.run_sparingly(_OnDemand, functools.partial(run.outputs, [*spare, *attended])))
        result = map_tensors(result, lambda x: merge(x, next(others)))
        for at, (first, second) in enumerate(zip(routed[earlier:], others, strict=True), earlier):
            routed[at] = merge(first, second) if first.ndim > 2 else merge(first[None], second[None]).flatten(0, 1)
        return result


class BackwardPattern(Pattern):
    kernels = ("unpad",)
    helps_decoding = False

    def __init__(self, layers: LayerPattern) -> None:
        self.layers = layers  # whose plans it shares

    def claims(self, symbol: Symbol, module: nn.Module) -> bool:
        return is_layer(module)

    def finder(self, symbol: Symbol) -> Splitter:
        layers = symbol.finder(self.layers)
        assert isinstance(layers, LayerFinder)
        return Splitter(symbol, self, layers.plans)
