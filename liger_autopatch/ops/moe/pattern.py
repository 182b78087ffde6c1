"""Experts whose weights are stacked, as transformers' experts implementations lay them out."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch import checking
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Replacement
from liger_autopatch.core.dispatch.scope import DECODING_GRAPH, Args, Kwargs
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.guards import summarise
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.integrations.experts import chosen_implementation, has_implementations
from liger_autopatch.integrations.sharding import may_release_weights
from liger_autopatch.ops.activation.gating import describe, find_activation, find_gating
from liger_autopatch.ops.activation.kernels import ActivationVariant
from liger_autopatch.reporting import harmless
from . import operation
from .grouped_matmul import require_suitable
from .kernels import ExpertsVariant


def _weight_names(module: nn.Module) -> list[str]:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return [first, "down_proj", *((f"{first}_bias", "down_proj_bias") if module.has_bias else ())]


class AdapterFactors(NamedTuple):
    """For each expert, `left @ right` is added to the weight in its stored layout."""

    left: Tensor
    right: Tensor


class ExpertsPlan(Replacement):
    kernel = "moe"

    def __init__(self, variant: ExpertsVariant, names: list[str]) -> None:
        self.variant, self.names = variant, names
        self.formula = f"experts with {describe(variant.activation)}{', biases' * (len(names) > 2)}"

    def run(self, *args: Any) -> Tensor:
        return self.run_adapted({}, None, *args)

    def _adapter(self, factors: AdapterFactors | None, weight: Tensor) -> operation.Adapter[Tensor]:
        if factors is None:
            return operation.NO_ADAPTER
        runtime.require_launchable(weight, *factors)
        if (*factors.left.shape[:2], factors.right.shape[2]) != weight.shape:
            raise runtime.Unsupported("an adapter does not fit its experts")
        first, second = factors if self.variant.transposed else (factors.right.mT, factors.left.mT)
        return operation.Adapter(
            *[x.to(weight.dtype, copy=True, memory_format=torch.contiguous_format) for x in (first, second)]
        )

    def run_adapted(
        self, adapters: dict[str, AdapterFactors], unmerged: Callable[[int, Tensor], Tensor] | None, module: nn.Module,
        x: Tensor, index: Tensor, routing: Tensor,
    ) -> Tensor:  # fmt: skip
        """`adapters` are keyed by their weight's name. `operation.Spec` describes `unmerged`."""
        inputs = operation.Inputs(index, x, routing, *[getattr(module, name) for name in self.names])
        gate_up, down = inputs.gate_up, inputs.down
        runtime.require_launchable(x, routing, gate_up, down, inputs.gate_up_bias, inputs.down_bias)
        fits = type(index) is Tensor and index.device == x.device and index.shape == routing.shape
        if not fits or x.ndim != 2 or index.shape[:-1] != x.shape[:1] or gate_up.dtype != down.dtype:
            raise runtime.Unsupported("the tokens, routing and weights do not fit each other")
        # With adapters, stock merges every expert for even one token.
        is_small = runtime.THRESHOLDS and index.numel() < 4 * len(down) and not (adapters or torch.is_grad_enabled())
        if index.numel() == 0 or (is_small and DECODING_GRAPH.get() is None):
            raise runtime.Declined(harmless("there are too few tokens to gain from sorting them"))
        require_suitable(x.device)
        operation.require_fit(self.variant, x, gate_up, down)
        if adapters:
            of_gate_up, of_down = (adapters.get(name) for name in self.names[:2])
            inputs = inputs._replace(
                gate_up_adapter=self._adapter(of_gate_up, gate_up), down_adapter=self._adapter(of_down, down)
            )
        return operation.run(self.variant, inputs, not (adapters or may_release_weights()), unmerged)


def _find_variant(probe: Probe) -> ActivationVariant:
    module = probe.module
    x = torch.empty((2, 16), device="cpu")
    if module.has_gate:
        recording = probe.record(function=lambda m, x: m._apply_gate(x), example=x)
        gating = find_gating(recording.nodes)
        is_all = (
            gating
            and gating.product is graph.without_casts(recording.only_output())
            and gating.gate is recording.inputs[1]
        )
        variant = gating.variant if gating and is_all and gating.variant.is_packed else None
    else:
        recording = probe.record(function=lambda m, x: m.act_fn(x), example=x)
        variant = find_activation(recording.only_output(), recording.inputs[1])
    if variant is None or any(node.op in ("call", "dropout") for node in recording.nodes):
        raise Mismatch("its activation is not one that the kernel has")
    return variant


def _agrees_with_stock(patched: PatchedFunction, probe: Probe, variant: ExpertsVariant) -> bool:
    """Checks the layout that the module's flags state against stock's results on small weights."""
    count, width, inner = probe.module.num_experts, 8, 12
    shapes: list[tuple[int, ...]] = [(width, inner * (1 + variant.activation.is_packed)), (inner, width)]
    shapes = [(count, *(shape if variant.transposed else shape[::-1])) for shape in shapes] + [
        (count, shape[1]) for shape in shapes
    ]
    names = _weight_names(probe.module)
    draw = functools.partial(torch.randn, generator=probe.generator, dtype=torch.float32)
    weights = [draw(shape) for shape in shapes[: len(names)]]
    double = copy.copy(probe.module)
    double.__dict__.update(zip(names, weights, strict=True))
    x, routing = draw(6, width), draw(6, 2)
    index = torch.randint(count, (6, 2), generator=probe.generator)
    with checking.against_stock(), torch.no_grad():
        stock = patched.stock(double, x, index, routing)
    used, compact = index.unique(return_inverse=True)
    operands: list[Any] = [weight[used] for weight in weights]
    ours = operation.reference(variant, compact, x, routing, *operands)
    return bool((ours - stock).norm() < 1e-5 * stock.norm())


class ExpertsPattern(Pattern):
    kernels = ("moe",)
    lookalike = ""

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        is_stacked = any(p is not None and p.ndim == 3 for p in module._parameters.values())
        return has_implementations(patched.stock) or (is_stacked and "Expert" in patched.name)

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        module = args[0]
        if not hasattr(module, "has_gate"):
            return None
        flags = [
            getattr(module, name, None) for name in ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")
        ]
        return chosen_implementation(module), len(args), summarise(list(kwargs)), is_parametrized(module), *flags

    def examples(self, patched: PatchedFunction, module: nn.Module | None) -> list[list[Tensor]]:
        return [[torch.empty((2, 2), device="cpu")] * 3]

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Replacement:
        module = probe.module
        if not hasattr(module, "has_gate") or not has_implementations(patched.stock):
            raise Mismatch("it does not use transformers' experts implementations")
        if is_parametrized(module):
            raise Mismatch("its weights are parametrised, as PEFT's are where lora cannot apply their adapters")
        if choice := chosen_implementation(module):
            raise Mismatch(f"the {choice} experts implementation was chosen")
        if getattr(module, "has_post_expert_norm", False):
            raise Mismatch("it normalises each expert's output")
        if len(probe.args) != 4 or probe.kwargs:
            raise Mismatch("it is called with more than the tokens and their routing, or with keywords")
        variant = ExpertsVariant(_find_variant(probe), module.is_transposed)
        if not _agrees_with_stock(patched, probe, variant):
            raise Mismatch("its numbers differ from the kernel's formula")
        return ExpertsPlan(variant, _weight_names(module))
