"""Backward on real tokens, for calls whose padded positions the script may get.

A layer runs twice: on the needed tokens as usual, and on the spare ones without gradients. No token attends to a spare
one, so the second run only has to borrow the first run's keys and values. It is differentiated, by running it again,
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
from liger_autopatch.core.runtime import Declined, Unsupported, require_eager
from liger_autopatch.core.selection import selection
from liger_autopatch.core.tracing.kv_cache import is_cache
from liger_autopatch.core.trees import map_tensors, tensors_in
from liger_autopatch.graphs import eager as ordinary
from liger_autopatch.graphs.checkpoint import Checkpointing
from liger_autopatch.integrations.bodies import ROUTER_LOGITS, collected_outputs
from liger_autopatch.layer.pattern import SharingPlans
from liger_autopatch.layer.plan import LayerPlans
from liger_autopatch.ops.attention import borrowed_keys
from liger_autopatch.reporting import harmless
from .batch import PaddedBatch
from .flat import FlatForm, find_form, prove_call, tensors_of, with_tensors

EXPECTING_CALLS = 100  # After a gradient has reached its padding, a layer expects one for this many calls.
NO_BACKWARD = harmless("the script gets the padded positions, and there is no backward pass in which to skip them")
_ANY_TENSOR = torch.empty(0, device="meta")


class _Decision(NamedTuple):
    form: FlatForm
    batch: PaddedBatch
    mask: Tensor  # attention's, for the batch's own shape
    expects_gradient: bool  # on the padding, so the spare tokens' run has gradients from the start
    seed: int | None  # of that run's dropout


class _Loan(NamedTuple):
    """Under a checkpoint the needed tokens' keys and values are not saved. A rerun computes them again."""

    attended: list[Tensor]  # The first run takes them out.
    mask: Tensor  # the needed tokens'
    random_state: Tensor | None  # as their run began


class _KeysFound(Exception):
    """Ends a run that was needed only for its keys and values."""


def _stop_at_cache(keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
    raise _KeysFound(keys, values)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class _SpareRun:
    """The layer on the spare tokens. Backward keeps its inputs, and none of its activations."""

    loan: _Loan | None = None

    def __init__(self, splitter: Splitter, decision: _Decision, args: Args, kwargs: Kwargs) -> None:
        self.splitter, self.decision, self.layer = splitter, decision, args[0]
        self.modes, self.count = ordinary.Modes.current(args[1].device.type), len(decision.form.inputs)
        self.attention, self.revision = decision.form.patched_attention(), selection.revision
        self.call = decision.form.with_blank_cache(*map_tensors((args, kwargs), lambda _: _ANY_TENSOR))

    def __call__(self, layer: nn.Module, tensors: Sequence[Tensor], with_gradients: bool) -> list[Tensor]:
        """`tensors` are the call's, and then the needed tokens' keys and values. Without those, it returns its own."""
        form, seed, attended = self.decision.form, self.decision.seed, tensors[self.count :]
        if self.loan is not None:
            attended = self._borrow(self.loan, layer, attended)
        args, kwargs = form.with_blank_cache(*with_tensors(*self.call, tensors), None if attended else _stop_at_cache)
        with self.modes.entered(with_gradients), ordinary.drawing_from(_generator(args[1].device), seed):
            running.scope.override(self.attention, None, functools.partial(self._attend, iter(attended)), True)
            try:
                return tensors_in([ordinary.run(self.splitter.patched, (layer, *args[1:]), kwargs)])
            except _KeysFound as found:
                return list(found.args)

    def _borrow(self, loan: _Loan, layer: nn.Module, needed: Sequence[Tensor]) -> list[Tensor]:
        """With a loan, the needed tokens' inputs come in the place of their keys and values."""
        if loan.attended:
            self.loan = loan._replace(attended=[])
            return loan.attended
        tensors = [loan.mask if is_mask else x for x, is_mask in zip(needed, self.decision.form.is_mask, strict=True)]
        args, kwargs = with_tensors(*self.call, tensors)
        drawing_again = ordinary.drawing_from(_generator(args[1].device), loan.random_state)
        with self.modes.entered(True), drawing_again, borrowed_keys.collecting() as found:
            ordinary.run(self.splitter.patched, (layer, *args[1:]), kwargs)
        return found

    def _attend(self, attended: Iterator[Tensor], args: Args, kwargs: Kwargs) -> tuple[Tensor, None]:
        """In the batch's own shape, since stock lets a query that sees no key attend to its whole row."""
        (module, q, k, v, _, *others), batch = args, self.decision.batch
        q = batch.merge(q.new_zeros(()).expand(*q.shape[:2], len(batch.needed), q.shape[3]), q, 2)
        k, v = (batch.merge(next(attended), spare, 2) for spare in (k, v))
        outer, running.scope = running.scope, Scope(running.scope.kernels)
        try:
            output = DISPATCHERS[self.attention]((module, q, k, v, self.decision.mask, *others), kwargs)[0]  # type: ignore[index]
        finally:
            running.scope = outer
        return batch.split(output)[1], None

    def outputs(self, tensors: Sequence[Tensor], is_unread: bool = False) -> Sequence[Tensor]:
        if self.decision.expects_gradient or not torch.is_grad_enabled():
            return self(self.layer, tensors, torch.is_grad_enabled())
        return _OnDemand.apply(self, is_unread, len(tensors), *tensors, *self.decision.form.weights(self.layer))

    def gradients(
        self, layer: nn.Module, tensors: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Gradient]
    ) -> list[Gradient]:
        """`layer` is a snapshot, and `tensors` end with the values of its weights."""
        form, weights = self.decision.form, self.decision.form.weights(layer)
        has_other_kernels = selection.disabled or selection.revision != self.revision
        if self.attention.function not in PATCHED or (form.may_drop and has_other_kernels):
            raise RuntimeError(
                f"A gradient has reached padded positions, so {self.splitter.patched.name} has to run again, but the "
                "kernels have been switched since its forward pass. Switch them after backward."
            )
        self.decision.batch.count_differentiated()
        self.splitter.expecting[self.layer] = EXPECTING_CALLS
        given, values = tensors[: len(tensors) - len(weights)], tensors[len(tensors) - len(weights) :]
        if torch.is_grad_enabled():  # `create_graph`
            values = [
                joined(x, weight) if weight.requires_grad else x for x, weight in zip(values, weights, strict=True)
            ]

        def run(*aliases: Tensor) -> list[Tensor]:
            replaced: dict[int, object] = dict(zip(map(id, weights), aliases[len(given) :], strict=True))
            with _torch.disable_dispatch_modes():  # Under one, stock code would run, and draw other masks.
                return self(ordinary.twin_of(layer, replaced), aliases[: len(given)], True)

        return differentiate(run, [*given, *values], needs, grads)


class _OnDemand(torch.autograd.Function):
    """It returns the weights' gradients through autograd, so DDP and FSDP stay in step if only one rank reruns."""

    @staticmethod
    def forward(ctx: Any, run: _SpareRun, is_unread: bool, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors[:count])
        ctx.set_materialize_grads(False)
        if is_unread:  # A checkpoint's recomputation ends as soon as the tensors are saved.
            return (tensors[0].new_empty(()),)
        ctx.run, ctx.layer = run, ordinary.snapshot_of(run.layer, {})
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
        if not _torch.is_graph_kept():  # the node lives for as long as the script keeps its loss
            ctx.run = ctx.layer = ctx.weights = None
        return None, None, None, *found


def _batch_of(args: Args, kwargs: Kwargs) -> PaddedBatch | None:
    for value in (*args[2:], *kwargs.values()):
        if (recipe := recipe_of(value)) is not None and isinstance(batch := recipe.structure.padding, PaddedBatch):
            return batch
    return None


class Splitter(Checkpointing):
    """For all the layers that have one `forward`."""

    kernel = "unpad"
    includes = ("residual_norm", "shared_input")  # the calls that it makes get them

    def __init__(self, patched: PatchedFunction, pattern: Pattern, plans: LayerPlans) -> None:
        self.patched, self.pattern, self.plans = patched, pattern, plans
        self.expecting: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

    def find(self, args: Args, kwargs: Kwargs) -> Splitter | None:
        batch = None if ordinary.inside.layer else _batch_of(args, kwargs)
        return self if batch is not None and batch.is_worth_splitting else None

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        decision = recompute.decide_by(self, self._decide, args, kwargs)
        return ordinary.run(patched, args, kwargs) if decision is None else self._run(decision, args, kwargs, False)

    def in_place_of_region(self, args: Args, kwargs: Kwargs) -> object:
        """Only the needed tokens' run is checkpointed, so that backward repeats nothing else and can be replayed."""
        is_usual = args[0] not in self.expecting and recompute.current_region() is None
        if not is_usual or any(map(is_cache, (*args, *kwargs.values()))):
            return None
        decision = self._decide(args, kwargs)
        return decision and self._run(decision, args, kwargs, True)

    def _decide(self, args: Args, kwargs: Kwargs) -> _Decision | None:
        """A layer with dropout is split in every call, since it would draw other masks if it were not."""
        layer, batch, tensors = args[0], _batch_of(args, kwargs), tensors_of(args, kwargs)
        assert batch is not None
        try:
            require_eager()
            if ROUTER_LOGITS in collected_outputs():  # A merged copy of them would not get the layer's own gradient.
                raise Declined("the script gets its router logits, so backward keeps its padding")
            plan, form = find_form(self.plans, args, kwargs)
            form.patched_attention()
            trains = torch.is_grad_enabled() and any(x.requires_grad for x in (*tensors, *form.weights(layer)))
            expects_gradient = trains and self._expects_gradient(layer)
            if not form.may_drop and (expects_gradient or not trains):
                raise Declined("a gradient reaches its padded positions" if trains else NO_BACKWARD)
            if form.store is not None and recompute.current_region() is not None:
                raise Declined("it is checkpointed with a KV cache, which a recomputation writes to again")
            prove_call(self.patched, self.plans, plan, batch, args, kwargs, len(batch.needed), len(batch.spare))
        except Unsupported as reason:
            batch.reason = str(reason)
            return None
        if trains and not expects_gradient:
            batch.count_skipped(in_forward=False)
        mask = tensors[form.is_mask.index(True)]
        recipe = recipe_of(mask)
        assert recipe is not None
        mask = defer(recipe._replace(structure=recipe.structure._replace(is_unpadded=True)), mask.dtype)
        seed = zlib.crc32(_generator(args[1].device).get_state().numpy().data) if form.may_drop else None
        return _Decision(form, batch, mask, expects_gradient, seed)

    def _expects_gradient(self, layer: nn.Module) -> bool:
        """This changes the rounding, so it is never expected under deterministic algorithms."""
        left = self.expecting.pop(layer, 0)
        if left > 1:
            self.expecting[layer] = left - 1
        return left > 0 and not torch.are_deterministic_algorithms_enabled()

    def _run(self, decision: _Decision, args: Args, kwargs: Kwargs, is_checkpointed: bool) -> object:
        form, batch, run = decision.form, decision.batch, _SpareRun(self, decision, args, kwargs)
        tensors = tensors_of(args, kwargs)
        tensors[form.is_mask.index(True)] = decision.mask  # an offloaded mask comes back as an ordinary tensor
        needed, spare = form.parts(tensors, batch, with_spare=True)

        def merge(first: Tensor, second: Tensor, dim: int = 1) -> Tensor:
            second = second if first.requires_grad else second.detach()
            return batch.merge(first, second, dim, drops_zeros=not decision.expects_gradient)

        def update_cache(*states: Tensor) -> tuple[Tensor, ...]:
            """Attention reads the cache's own tensors, so that they get the gradient that they get in stock."""
            whole = [merge(*pair, 2) for pair in zip(states, run.outputs(spare), strict=True)]
            stored = form.cache_in(args, kwargs).update(*whole, form.cache_index(args[0]))
            for x in stored:
                batch.watch_hooks(x)
            return tuple(batch.take(x, 2) for x in stored)

        flat_args, flat_kwargs = form.with_blank_cache(*with_tensors(args, kwargs, needed), update_cache)
        state = _generator(args[1].device).get_state() if is_checkpointed and form.may_drop else None
        with borrowed_keys.collecting() as attended:
            if is_checkpointed:
                function = functools.partial(self.patched.function, args[0], **flat_kwargs)
                result = checkpoint(function, *flat_args[1:], use_reentrant=False)
            else:
                result = ordinary.run(self.patched, flat_args, flat_kwargs)
        if is_checkpointed:
            run.loan = _Loan(attended, needed[form.is_mask.index(True)], state)
            attended = [args[1].new_empty(0) if is_mask else x for x, is_mask in zip(needed, form.is_mask, strict=True)]
        others = iter(recompute.run_sparingly(_OnDemand, functools.partial(run.outputs, [*spare, *attended])))
        result = map_tensors(result, lambda x: merge(x, next(others)))
        batch.hook_tables += _torch.backward_hook_tables(args[0])
        for x in (args[1], *tensors_in([result])):
            batch.watch_hooks(x)
        return result


class BackwardPattern(SharingPlans):
    kernels = ("unpad",)

    def finder(self, patched: PatchedFunction) -> Splitter:
        return Splitter(patched, self, self.layers.finder_at(patched).plans)
