"""Runs a layer's Python again: to capture it, to check a capture, or for a backward pass that no graph covers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from liger_autopatch.core.dispatch import exposure
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.module_copy import snapshot_of, with_tensors_replaced
from liger_autopatch.core.runtime import PLAIN_TYPES
from liger_autopatch.core.tracing.kv_cache import Answer
from liger_autopatch.core.trees import tensors_in
from liger_autopatch.layer import eager
from liger_autopatch.layer.plan import LayerPlan, LayerPlans
from liger_autopatch.ops.attention import borrowed_keys
from .call import LayerCall


def leaf_like(x: Tensor) -> Tensor:
    """An alias of `x` without its hooks, and outside the script's autograd graph, which belongs to another stream."""
    if type(x) is nn.Parameter:
        return nn.Parameter(x.detach(), x.requires_grad)
    return x.detach().requires_grad_(x.requires_grad)


def layer_with(call: LayerCall, layer: nn.Module, tensors: Sequence[Tensor]) -> nn.Module:
    """A copy of `layer` that has the weights among `tensors`, which stand for `call.differentiable()`."""
    weights = zip(map(id, call.spec.weights(layer)), tensors[len(call.inputs) :], strict=True)
    return with_tensors_replaced(layer, dict(weights))


def without_weights(layer: nn.Module) -> nn.Module:
    """A snapshot that does not keep the layer's weights alive. Its own have their shapes, and take no memory."""
    plain = [x for x in (*layer.parameters(), *layer.buffers()) if type(x) in PLAIN_TYPES]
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
    # This has the layer's settings as they are in every call with this plan. A checkpointed layer has no snapshot,
    # since stock's recomputation sees the settings of that later moment.
    snapshot: nn.Module | None

    def run(
        self, call: LayerCall, layer: nn.Module, tensors: Sequence[Tensor], with_gradients: bool,
        is_static: bool = False, answer: Answer | None = None,
    ) -> RerunResult | None:  # fmt: skip
        """`tensors` stand for `call.differentiable()`. Returns None if the guards fail on a graph's static tensors."""
        args, kwargs = call.spec.with_blank_cache(*call.with_inputs(tensors[: len(call.inputs)], is_static), answer)
        args = (layer, *args[1:])
        with self.modes.entered(with_gradients), borrowed_keys.collecting(call.spec.lends_keys) as attended:
            exposure.IS_IN_GRAPH.set(is_static)
            if is_static and not self.plans.holds(self.plan, args, kwargs):
                return None
            result = eager.run(self.patched, args, kwargs)
            attended = [x.contiguous() for x in attended]
        return RerunResult(result, call.spec.cache_in(args, kwargs).update.stored if call.spec.store else attended)

    def outputs(
        self, call: LayerCall, tensors: Sequence[Tensor], with_gradients: bool, answer: Answer | None = None
    ) -> list[Tensor]:
        layer = layer_with(call, self.snapshot or call.layer, tensors)
        return tensors_in(self.run(call, layer, tensors, with_gradients, answer=answer))
