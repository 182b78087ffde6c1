"""Runs the layers' Python again: to capture it, to check a capture, or for a backward pass that no graph covers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_autopatch.core.autograd.adapter import joined
from liger_autopatch.core.dispatch import exposure
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.module_copy import snapshot_of, with_tensors_replaced
from liger_autopatch.core.runtime import PLAIN_TYPES
from liger_autopatch.core.tracing.kv_cache import Answer
from liger_autopatch.layer import eager
from liger_autopatch.layer.plan import LayerPlan, LayerPlans
from liger_autopatch.ops.attention import borrowed_keys
from .call import LayerCall
from .policy import Kind

T = TypeVar("T")


def leaf_like(x: Tensor, memory: Tensor) -> Tensor:
    """An alias of `memory` that stands for `x`.

    It has no hooks, and is outside the script's autograd graph, which belongs to another stream.
    """
    if type(x) is nn.Parameter:
        return nn.Parameter(memory.detach(), x.requires_grad)
    return memory.detach().requires_grad_(x.requires_grad)


def layers_with(call: LayerCall, layers: Sequence[nn.Module], tensors: Sequence[Tensor]) -> list[nn.Module]:
    """Copies of `layers` that have the weights among `tensors`, which stand for `call.differentiable()`."""
    supply = iter(tensors[len(call.inputs) :])
    return [with_tensors_replaced(x, {id(weight): next(supply) for weight in call.spec.weights(x)}) for x in layers]


def checkpointed(run: Callable[[], T]) -> T:
    """The recomputation leaves out the layer's last matmul. Dropout needs no saved state, as its masks are given."""
    with torch.enable_grad():
        return checkpoint(run, use_reentrant=False, preserve_rng_state=False)


def without_weights(layer: nn.Module, read: Sequence[Tensor]) -> nn.Module:
    """A snapshot that does not keep the layer's weights alive. Its own have their shapes, and take no memory.

    `read` are the weights that the layer reads, which under FSDP 1 are not parameters.
    """
    plain = [x for x in (*layer.parameters(), *layer.buffers(), *read) if type(x) in PLAIN_TYPES]
    empty = {id(x): nn.Parameter(x.new_empty(()).expand_as(x), x.requires_grad) for x in plain}
    return with_tensors_replaced(snapshot_of(layer), empty)


class RerunResult(NamedTuple):
    result: object
    stored: list[Tensor]  # the keys and values for the KV cache or for `borrowed_keys`


class RerunContext(NamedTuple):
    """What it takes to run a call's Python again, at any time."""

    patched: PatchedFunction
    plans: LayerPlans
    plan: LayerPlan
    modes: eager.CallModes
    # These have the layers' settings as they are in every call with this plan. Checkpointed layers have none, since
    # stock's recomputation sees the settings of that later moment.
    snapshots: list[nn.Module]

    def run(
        self, call: LayerCall, layer: nn.Module, inputs: Sequence[Tensor], size: int | None = None,
        answer: Answer | None = None,
    ) -> RerunResult | None:  # fmt: skip
        """Runs one layer. With a `size` the inputs are a graph's own, and None means that they fail the guards."""
        args, kwargs = call.spec.with_blank_cache(*call.with_inputs(inputs, size), answer)
        args, with_gradients = (layer, *args[1:]), call.kind is not Kind.NO_GRADIENTS
        with self.modes.entered(with_gradients), borrowed_keys.collecting(call.spec.lends_keys) as attended:
            exposure.IS_IN_GRAPH.set(size is not None)
            if size is not None and not self.plans.holds(self.plan, args, kwargs):
                return None
            result = eager.run(self.patched, args, kwargs)
            attended = [x.contiguous() for x in attended]
        return RerunResult(result, call.spec.cache_in(args, kwargs).update.stored if call.spec.store else attended)

    def outputs(
        self, call: LayerCall, tensors: Sequence[Tensor], count: int | None = None, answer: Answer | None = None,
        between: Sequence[Tensor] = (),
    ) -> list[Tensor]:  # fmt: skip
        """The outputs of the first `count` layers. `tensors` stand for `call.differentiable()`.

        `between` has the later layers' inputs as forward saved them. A checkpoint uses those even if weights change.
        """
        layers, outputs = layers_with(call, (self.snapshots or call.layers)[:count], tensors), list[Tensor]()
        hidden, *others = tensors[: len(call.inputs)]
        for at, layer in enumerate(layers):
            if at and between:
                hidden = joined(between[at - 1].narrow(min(1, hidden.ndim - 2), 0, call.length), hidden)
            run = functools.partial(self.run, call, layer, (hidden, *others), None, answer)
            ran = checkpointed(run) if call.kind is Kind.CHECKPOINTED and len(layers) > 1 else run()
            found = call.spec.own_results(ran)
            hidden, outputs = found[0], outputs + found
        return outputs
