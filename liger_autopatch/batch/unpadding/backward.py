"""Skips the padding in backward alone, for calls in which the script may read the padded positions.

A layer runs twice: on the needed tokens as usual, and on the skipped ones without gradients. No token attends to a
skipped one, so the second run needs only the first run's keys and values. It is differentiated, by running it again,
only if a gradient other than zero reaches it.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_autopatch.batch.mask import defer, recipe_of
from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.autograd.adapter import differentiate, joined
from liger_autopatch.core.autograd.records import Gradient
from liger_autopatch.core.autograd.unused import hide_from_hooks
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern
from liger_autopatch.core.dispatch.scope import Args, Kwargs, Scope, running
from liger_autopatch.core.module_copy import snapshot_of, with_tensors_replaced
from liger_autopatch.core.runtime import Declined, Unsupported, require_eager
from liger_autopatch.core.selection import selection
from liger_autopatch.core.tracing.kv_cache import is_cache
from liger_autopatch.core.trees import map_tensors, tensors_in
from liger_autopatch.integrations.bodies import ROUTER_LOGITS, collected_outputs
from liger_autopatch.layer import eager
from liger_autopatch.layer.biases import MAKES_BIAS, makes_bias
from liger_autopatch.layer.checkpoint import Checkpointing
from liger_autopatch.layer.pattern import SharingPlans
from liger_autopatch.layer.plan import LayerPlans
from liger_autopatch.ops.attention import borrowed_keys
from liger_autopatch.ops.common.dropout import generator_of
from liger_autopatch.ops.linear.flat_dropout import LAYER_MASKS, LayerMasks
from liger_autopatch.reporting import harmless
from .batch import REACHES_PADDING, PaddedBatch, batch_of
from .flat import FlatSpec, find_plan, flat_spec, prove_call, with_tensors

EXPECTING_CALLS = 100  # After a gradient has reached its padding, a layer expects one for this many calls.
NO_BACKWARD = harmless("the script gets the padded positions, and there is no backward pass in which to skip them")
CHECKPOINTED_CACHE = "it is checkpointed with a KV cache, which a recomputation writes to again"
_PLACEHOLDER = torch.empty(0, device="meta")


class _SplitDecision(NamedTuple):
    spec: FlatSpec
    batch: PaddedBatch
    mask: Tensor  # attention's mask, in the batch's own shape
    expects_gradient: bool  # If True, the run on the padding has gradients from the start.
    seed: int | None  # the seed of that run's dropout


class _KeySource(NamedTuple):
    """A checkpoint does not save the needed tokens' keys and values. This holds what it takes to compute them again."""

    attended: list[Tensor]  # the keys and values, until the forward pass has used them
    mask: Tensor  # the needed tokens' mask
    random_state: Tensor | None  # the generator's state when their run began


class _KeysFound(Exception):
    """Ends a run that was needed only for its keys and values."""


def _stop_at_cache(keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
    raise _KeysFound(keys, values)


class _PaddingRun:
    """Runs the layer on the skipped tokens. It saves its inputs for backward, and none of its activations."""

    key_source: _KeySource | None = None

    def __init__(self, splitter: Splitter, decision: _SplitDecision, args: Args, kwargs: Kwargs) -> None:
        self.splitter, self.decision, self.layer = splitter, decision, args[0]
        self.modes, self.count = eager.CallModes.current(args[1].device.type), len(decision.spec.inputs)
        self.attention, self.revision = decision.spec.patched_attention(), selection.revision
        self.call = decision.spec.with_blank_cache(*map_tensors((args, kwargs), lambda _: _PLACEHOLDER))

    def __call__(self, layer: nn.Module, tensors: Sequence[Tensor], with_gradients: bool) -> list[Tensor]:
        """`tensors` are the inputs, then the needed tokens' keys and values. Without those, it returns its own."""
        spec, seed, attended = self.decision.spec, self.decision.seed, tensors[self.count :]
        if self.key_source is not None:
            attended = self._needed_keys(self.key_source, layer, attended)
        args, kwargs = spec.with_blank_cache(*with_tensors(*self.call, tensors), None if attended else _stop_at_cache)
        with self.modes.entered(with_gradients), eager.drawing_from(generator_of(args[1]), seed):
            running.scope.override(self.attention, None, functools.partial(self._attend, iter(attended)), True)
            if spec.may_drop:
                LAYER_MASKS.set(LayerMasks(self.decision.batch.skipped_places))
            try:
                return spec.own_results(eager.run(self.splitter.patched, (layer, *args[1:]), kwargs))
            except _KeysFound as found:
                return list(found.args)

    def _needed_keys(self, keys: _KeySource, layer: nn.Module, needed: Sequence[Tensor]) -> list[Tensor]:
        """The needed tokens' keys and values. Under a checkpoint they are computed again from those tokens' inputs."""
        if keys.attended:
            self.key_source = keys._replace(attended=[])
            return keys.attended
        tensors = [keys.mask if is_mask else x for x, is_mask in zip(needed, self.decision.spec.is_mask, strict=True)]
        args, kwargs = with_tensors(*self.call, tensors)
        drawing_again = eager.drawing_from(generator_of(args[1]), keys.random_state)
        with self.modes.entered(True), drawing_again, borrowed_keys.collecting() as found:
            eager.run(self.splitter.patched, (layer, *args[1:]), kwargs)
        return found

    def _attend(self, attended: Iterator[Tensor], args: Args, kwargs: Kwargs) -> tuple[Tensor, None]:
        """Attends in the batch's own shape, since stock lets a query that sees no key attend to its whole row."""
        (module, q, k, v, _, *others), batch = args, self.decision.batch
        q = batch.merge(q.new_zeros(()).expand(*q.shape[:2], len(batch.needed), q.shape[3]), q, 2)
        k, v = (batch.merge(next(attended), skipped, 2) for skipped in (k, v))
        outer, running.scope = running.scope, Scope(running.scope.kernels)
        try:
            output = DISPATCHERS[self.attention]((module, q, k, v, self.decision.mask, *others), kwargs)[0]  # type: ignore[index]
        finally:
            running.scope = outer
        return batch.split(output)[1], None

    def outputs(self, tensors: Sequence[Tensor], is_unread: bool = False) -> Sequence[Tensor]:
        if self.decision.expects_gradient or not torch.is_grad_enabled():
            return self(self.layer, tensors, torch.is_grad_enabled())
        return _LazyBackward.apply(self, is_unread, len(tensors), *tensors, *self.decision.spec.weights(self.layer))

    def gradients(
        self, layer: nn.Module, tensors: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Gradient]
    ) -> list[Gradient]:
        """`layer` is a snapshot, and `tensors` end with the values of its weights."""
        spec, weights = self.decision.spec, self.decision.spec.weights(layer)
        has_other_kernels = selection.disabled or selection.revision != self.revision
        if self.attention.function not in PATCHED or (spec.may_drop and has_other_kernels):
            raise RuntimeError(
                f"A gradient has reached padded positions, so {self.splitter.patched.name} has to run again, but the "
                "kernels have been switched since its forward pass. Switch them after backward."
            )
        self.decision.batch.count_differentiated()
        self.splitter.expecting[self.layer] = EXPECTING_CALLS
        given, values = tensors[: len(tensors) - len(weights)], tensors[len(tensors) - len(weights) :]
        if torch.is_grad_enabled():  # This is a backward pass with `create_graph`.
            values = [
                joined(x, weight) if weight.requires_grad else x for x, weight in zip(values, weights, strict=True)
            ]

        def run(*aliases: Tensor) -> list[Tensor]:
            replaced = dict(zip(map(id, weights), aliases[len(given) :], strict=True))
            with _torch.disable_dispatch_modes():  # Under a mode, stock code would run and draw other masks.
                return self(with_tensors_replaced(layer, replaced), aliases[: len(given)], True)

        return differentiate(run, [*given, *values], needs, grads)


class _LazyBackward(torch.autograd.Function):
    """It returns the weights' gradients through autograd, so DDP and FSDP stay in step if only one rank reruns."""

    @staticmethod
    def forward(ctx: Any, run: _PaddingRun, is_unread: bool, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors[:count])
        ctx.set_materialize_grads(False)
        if is_unread:  # A checkpoint's recomputation ends as soon as the tensors are saved.
            return (tensors[0].new_empty(()),)
        ctx.run, ctx.layer = run, snapshot_of(run.layer)
        ctx.weights, ctx.versions = [x.detach() for x in tensors[count:]], _torch.versions_of(tensors[count:])
        ctx.is_leaf = [x.is_leaf for x in tensors if x.requires_grad]
        return tuple(run(run.layer, tensors[:count], False))

    @staticmethod
    def backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        found: list[Gradient] = [None] * len(needs)
        if any(grad is not None for grad in grads):
            if _torch.versions_of(ctx.weights) != ctx.versions:
                raise RuntimeError(
                    "A gradient has reached padded positions, so their layer has to run again, but its weights have "
                    "been changed in place. Change them after backward, or add -unpad to LIGER_KERNELS."
                )
            found = ctx.run.gradients(ctx.layer, (*tensors, *ctx.weights), needs, grads)
        hide_from_hooks(ctx, ctx.is_leaf)
        if not _torch.is_graph_kept():  # The node lives for as long as the script keeps its loss.
            ctx.run = ctx.layer = ctx.weights = None
        return None, None, None, *found


def _noted(result: object, args: Args, kwargs: Kwargs) -> object:
    if (batch := batch_of(args, kwargs)) is not None and batch.sharing is not None:
        batch.sharing.note_split(args[0], result, batch.reason)
    return result


class Splitter(Checkpointing):
    """Splits calls into needed and skipped tokens, for all the layers that share a `forward`."""

    kernel = "unpad"
    includes = ("residual_norm", "shared_input", "lora")  # The calls that it makes get these kernels.

    def __init__(self, patched: PatchedFunction, pattern: Pattern, plans: LayerPlans) -> None:
        self.patched, self.pattern, self.plans = patched, pattern, plans
        self.expecting: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

    def find(self, args: Args, kwargs: Kwargs) -> Splitter | None:
        batch = None if eager.inside.layer else batch_of(args, kwargs)
        return self if batch is not None and batch.is_worth_splitting else None

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        decision = recompute.decide_by(self, self._decide, args, kwargs)
        result = eager.run(patched, args, kwargs) if decision is None else self._run(decision, args, kwargs, False)
        return _noted(result, args, kwargs)

    def in_place_of_region(self, args: Args, kwargs: Kwargs) -> object:
        """Only the needed tokens' run is checkpointed, so that backward repeats nothing else and can be replayed."""
        is_usual = args[0] not in self.expecting and recompute.current_region() is None
        if not is_usual or any(map(is_cache, (*args, *kwargs.values()))):
            return None
        decision = self._decide(args, kwargs)
        return decision and _noted(self._run(decision, args, kwargs, True), args, kwargs)

    def _decide(self, args: Args, kwargs: Kwargs) -> _SplitDecision | None:
        """A layer with dropout is split in every call, since it would draw other masks if it were not."""
        layer, batch, tensors = args[0], batch_of(args, kwargs), tensors_in((args, kwargs))
        assert batch is not None
        try:
            require_eager()
            if ROUTER_LOGITS in collected_outputs():  # A merged copy of them would not get the layer's own gradient.
                raise Declined("the script gets its router logits, so backward keeps its padding")
            plan = find_plan(self.plans, args, kwargs)
            if makes_bias(plan.recording):
                batch.redraws_with_bias = True
                raise Declined(MAKES_BIAS)
            spec = flat_spec(plan, layer)
            spec.patched_attention()
            shared = batch.sharing and batch.sharing.batch_for_split(self.patched, self.plans, plan, args, kwargs)
            trains = torch.is_grad_enabled() and any(x.requires_grad for x in (*tensors, *spec.weights(layer)))
            expects_gradient = trains and self._expects_gradient(layer)
            if not (spec.may_drop or shared) and (expects_gradient or not trains):
                raise Declined(REACHES_PADDING if trains else NO_BACKWARD)
            if spec.store is not None and recompute.current_region() is not None:
                raise Declined(CHECKPOINTED_CACHE)
            if shared is None:
                prove_call(self.patched, self.plans, plan, batch, args, kwargs, len(batch.needed), len(batch.skipped))
        except Unsupported as reason:
            batch.note_kept(str(reason))
            return None
        if trains and not expects_gradient:
            batch.count_skipped(in_forward=False)
        elif not batch.is_skipped:
            batch.note_kept(REACHES_PADDING if trains else NO_BACKWARD)
        if batch.sharing is not None and shared is not None:
            batch.sharing.count_use()
        batch.redraws_in_decoder |= batch.feeds_decoder and spec.may_drop
        mask = tensors[spec.is_mask.index(True)]
        recipe = recipe_of(mask)
        assert recipe is not None
        mask = defer(recipe._replace(structure=recipe.structure._replace(is_unpadded=True)), mask.dtype)
        seed = zlib.crc32(generator_of(args[1]).get_state().numpy().data) if spec.may_drop else None
        return _SplitDecision(spec, shared or batch, mask, expects_gradient, seed)

    def _expects_gradient(self, layer: nn.Module) -> bool:
        """Expecting a gradient changes the rounding, so deterministic algorithms turn it off."""
        left = self.expecting.pop(layer, 0)
        if left > 1:
            self.expecting[layer] = left - 1
        return left > 0 and not torch.are_deterministic_algorithms_enabled()

    def _run(self, decision: _SplitDecision, args: Args, kwargs: Kwargs, is_checkpointed: bool) -> object:
        spec, batch, run = decision.spec, decision.batch, _PaddingRun(self, decision, args, kwargs)
        tensors = tensors_in((args, kwargs))
        tensors[spec.is_mask.index(True)] = decision.mask  # An offloaded mask comes back as a plain tensor.
        needed, skipped = spec.parts(tensors, batch, with_skipped=True)

        def merge(first: Tensor, second: Tensor, dim: int = 1) -> Tensor:
            second = second if first.requires_grad else second.detach()
            return batch.merge(first, second, dim, drops_zeros=not decision.expects_gradient)

        def update_cache(*states: Tensor) -> tuple[Tensor, ...]:
            """Attention reads the cache's own tensors, so that they get the gradient that they get in stock."""
            whole = [merge(*pair, 2) for pair in zip(states, run.outputs(skipped), strict=True)]
            stored = spec.cache_in(args, kwargs).update(*whole, spec.cache_index(args[0]))
            for x in stored:
                batch.watch_hooks(x)
            return tuple(batch.take(x, 2) for x in stored)

        flat_args, flat_kwargs = spec.with_blank_cache(*with_tensors(args, kwargs, needed), update_cache)
        state = generator_of(args[1]).get_state() if is_checkpointed and spec.may_drop else None
        with borrowed_keys.collecting() as attended:
            if is_checkpointed:
                function = functools.partial(self.patched.function, args[0], **flat_kwargs)
                result = checkpoint(function, *flat_args[1:], use_reentrant=False)
            else:
                result = eager.run(self.patched, flat_args, flat_kwargs)
        if is_checkpointed:
            run.key_source = _KeySource(attended, needed[spec.is_mask.index(True)], state)
            attended = [args[1].new_empty(0) if is_mask else x for x, is_mask in zip(needed, spec.is_mask, strict=True)]
        others = recompute.run_sparingly(_LazyBackward, functools.partial(run.outputs, [*skipped, *attended]))
        merged = list(map(merge, spec.own_results(result), others))
        batch.hook_tables += _torch.backward_hook_tables(args[0])
        for x in (args[1], *merged):
            batch.watch_hooks(x)
        return spec.with_results(result, merged, tensors)


class BackwardPattern(SharingPlans):
    kernels = ("unpad",)

    def finder(self, patched: PatchedFunction) -> Splitter:
        return Splitter(patched, self, self.layers.finder_at(patched).plans)
