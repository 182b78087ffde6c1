"""Never computes the padding, in a model call whose dry run has shown that no result depends on it.

The first layer takes the needed tokens out of the batch, the layers pass that flat row on, and the last puts it back.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from liger_autopatch.batch.layout import DOCUMENTS
from liger_autopatch.core import recompute
from liger_autopatch.core.dispatch import install
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import OwnPlan, Proceed, Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined, Unsupported, require_eager
from liger_autopatch.core.selection import Kernels
from liger_autopatch.core.trees import map_tensors, tensors_in
from liger_autopatch.integrations.bodies import ROUTER_LOGITS, collected_outputs
from liger_autopatch.layer.pattern import LayerPattern
from liger_autopatch.layer.plan import is_layer
from .batch import PaddedBatch
from .flat import find_spec, prove_call, row_numbers, with_tensors

KERNELS = ("unpad", "shared_prefix")  # Both run layers on a flat row.
FOREIGN_CHECKPOINT = "its layers are checkpointed by code that would not repeat the choice of tokens"
# This runs a layer's call through the function that it is given. The arguments begin with the hidden states.
PreparedCall: TypeAlias = Callable[[Proceed, Args, Kwargs], object]


class FlatLayers(Protocol):
    """Prepares the layers' calls, in one call of a model."""

    is_inside: bool  # It is True while a layer runs on the arguments that were prepared here.

    def expects(self, layer: object) -> bool: ...

    def next_call(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> PreparedCall: ...


class LayerStep(NamedTuple):
    """One call of a layer, as the dry run saw it."""

    layer: int  # the layer's id
    patched: PatchedFunction
    group: int  # Layers that share a plan have the same group.
    takes_documents: bool
    stays_flat: bool  # Only the next layer uses its hidden states.
    passed_on: Container[int]  # These of its result's tensors are arguments that it returns, such as a bias.


@dataclass
class FlatCall:
    batch: PaddedBatch
    others: Sequence[Tensor] | None  # the flat tensors after the hidden states, or None to keep the padding
    documents: Tensor | None
    stays_flat: bool
    passed_on: Container[int] = ()

    def __call__(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        batch, others, documents, hidden = self.batch, self.others, self.documents, args[0]
        if others is None:
            return run_as_it_is(proceed, (batch.fill(hidden) if is_flat(hidden, batch) else hidden, *args[1:]), kwargs)
        args, kwargs = with_tensors(args, kwargs, [hidden if is_flat(hidden, batch) else batch.take(hidden), *others])
        routed = collected_outputs().get(ROUTER_LOGITS, [])
        earlier = len(routed)
        result = run_as_it_is(proceed, args, kwargs if documents is None else kwargs | {DOCUMENTS: documents})
        routed[earlier:] = [
            batch.fill(x) if x.ndim > 2 else batch.fill(x[None]).flatten(0, 1) for x in routed[earlier:]
        ]
        kept = {
            id(x) for at, x in enumerate(tensors_in(result)) if at in self.passed_on or (self.stays_flat and not at)
        }
        return map_tensors(result, lambda x: x if id(x) in kept else batch.fill(x))


class Skipping:
    """Follows one model call through the steps that its dry run saw."""

    def __init__(self, batch: PaddedBatch, steps: Sequence[LayerStep], layers: LayerPattern) -> None:
        self.batch, self.steps, self.layers, self.at = batch, steps, layers, 0
        self.with_gradients = torch.is_grad_enabled()
        self.is_inside = False
        # The key is a group and a tensor's id. The value is that tensor, which keeps the id taken, and its flat row.
        self._flat: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._refused: set[int] = set()
        # If it is set, the steps are a guess. It gives the proven ones at the first layer, or raises Declined.
        self.find_steps: Callable[[], Sequence[LayerStep]] | None = None

    def expects(self, layer: object) -> bool:
        return not self.is_inside and self.at < len(self.steps) and self.steps[self.at].layer == id(layer)

    @functools.cached_property
    def _documents(self) -> Tensor:
        return row_numbers(self.batch.real)

    def next_call(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> PreparedCall:
        """`args` begin with the hidden states."""
        if (find_steps := self.find_steps) is not None:
            self.find_steps = None
            try:
                self.steps = find_steps()
            except Declined as reason:
                self.batch.reason, self.steps = str(reason), ()
                return FlatCall(self.batch, None, None, False)
        step, others = self.steps[self.at], tensors_in((args[1:], kwargs))
        self.at += 1
        others += [self._documents] * step.takes_documents
        if step.group not in self._refused and not (others and all((step.group, id(x)) in self._flat for x in others)):
            try:
                self._prove(step, layer, args, kwargs)
            except Unsupported as reason:
                # The dry run has shown that padding cannot reach this layer's real tokens, so it can run in full.
                self.batch.reason = str(reason)
                self._refused.add(step.group)
                self.steps = self.steps if self.batch.is_skipped else ()
        if step.group in self._refused:
            return FlatCall(self.batch, None, None, False)
        self.batch.count_skipped(in_forward=True)
        flat = [self._flat[step.group, id(x)][1] for x in others]
        documents = flat.pop() if step.takes_documents else None
        return FlatCall(self.batch, flat, documents, step.stays_flat, step.passed_on)

    def _prove(self, step: LayerStep, layer: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """The dry run could not know the batch's sizes, which may send a layer's code down another path."""
        require_eager()
        if torch.is_grad_enabled() != self.with_gradients:
            raise Declined(FOREIGN_CHECKPOINT)
        batch, hidden, plans = self.batch, args[0], self.layers.finder_at(step.patched).plans
        if batch.feeds_decoder and not batch.real_on_cpu.numpy().any(1).all():
            raise Declined("one row is all padding, which the decoder's cross attention may then read")
        if is_flat(hidden, batch):
            hidden = hidden[:, :1].expand(batch.rows, batch.length, -1)
        kwargs = kwargs | {DOCUMENTS: self._documents} if step.takes_documents else kwargs
        args, kwargs = install.bind(step.patched, (layer, hidden, *args[1:]), kwargs)
        plan, spec = find_spec(plans, args, kwargs)
        prove_call(step.patched, plans, plan, batch, args, kwargs, len(batch.needed))
        batch.redraws_in_decoder |= batch.feeds_decoder and spec.may_drop
        for x, use in zip(tensors_in((args, kwargs))[1:], spec.inputs[1:], strict=True):
            if (step.group, id(x)) not in self._flat:
                self._flat[step.group, id(x)] = x, use.parts(x, batch, with_skipped=False)[0]


class _CurrentModelCall(threading.local):
    is_in_model = False
    mask: object = None  # the mask of the nearest enclosing model
    skipping: FlatLayers | None = None


current = _CurrentModelCall()


def is_flat(hidden: Tensor, batch: PaddedBatch) -> bool:
    return hidden.shape[:2] == (1, len(batch.needed))


def run_as_it_is(proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
    skipping = current.skipping
    try:
        if skipping is not None:  # A checkpoint's recomputation comes after the model's call.
            skipping.is_inside = True
        return proceed(args, kwargs)
    finally:
        if skipping is not None:
            skipping.is_inside = False


class SkippingPattern(OwnPlan, Replacement):
    kernel, kernels, helps_decoding = "unpad", KERNELS, False
    includes = ("residual_norm", "shared_input", "lora")  # The call that it makes gets these kernels.

    def is_selected(self, kernels: Kernels) -> bool:
        return True

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return is_layer(module)

    def find(self, args: Args, kwargs: Kwargs) -> Replacement | None:
        return self if current.skipping is not None and current.skipping.expects(args[0]) else None

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        layer, skipping = args[0], current.skipping
        call = recompute.decide_by(self, lambda: skipping.next_call(layer, args[1:], kwargs) if skipping else None)
        assert call is not None
        return call(lambda given, named: DISPATCHERS[patched]((layer, *given), named), args[1:], kwargs)
