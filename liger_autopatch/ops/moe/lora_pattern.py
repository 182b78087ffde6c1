"""LoRA on stacked experts. PEFT merges each adapter into a copy of the weights at every call; `moe` need not.

PEFT wraps the experts once for each adapted parameter, so the outermost wrapper computes them all.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch import checking
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.children import patched_forward, replacement_for
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import PLAIN_TYPES, Declined
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.integrations.peft import adapts_a_parameter
from .pattern import AdapterFactors, ExpertsPlan


def _active(wrapper: Any) -> tuple[str, ...]:
    is_on = not (wrapper.disable_adapters or wrapper.merged)
    return tuple(name for name in wrapper.active_adapters if is_on and name in wrapper.lora_A)


def _is_out_by_in(wrapper: nn.Module) -> bool:
    return getattr(wrapper, "_did_swap_in_out_features", False)


def _factors(wrapper: Any) -> AdapterFactors:
    [name], count = _active(wrapper), wrapper.num_experts
    a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    if not {type(a), type(b)} <= PLAIN_TYPES or a.ndim != 2 or b.ndim != 2:
        raise Declined("the adapter's weights are sharded")
    a, b = a.reshape(count, -1, a.shape[1]), (b * wrapper.scaling[name]).reshape(len(b), -1, count).permute(2, 0, 1)
    return AdapterFactors(b, a) if _is_out_by_in(wrapper) else AdapterFactors(a.mT, b.mT)


def _unmerged(wrappers: list[Any], number: int, weight: Tensor) -> Tensor:
    """A saved base weight as forward read it. PEFT may since have merged adapters into its memory, through `.data`."""
    wrapper = wrappers[number]
    if wrapper is None or not wrapper.merged or not weight.is_set_to(wrapper.get_param()):
        return weight
    for name in reversed(wrapper.merged_adapters):
        with torch.no_grad():
            delta = wrapper.get_delta_weight(name)
        weight = weight - delta
    return weight


class ExpertLoraPlan(Replacement):
    kernel = "lora"
    formula = "W + scale * B A, for each expert"

    def run(self, *args: Any) -> Tensor:
        layer, given = args[0], args[1:]
        plan: Replacement | None = self
        wrappers: list[nn.Module] = []
        while isinstance(plan, ExpertLoraPlan):
            wrappers.append(layer)
            layer = layer.base_layer
            patched = patched_forward(layer)
            plan = None if patched is None else replacement_for(patched, (layer, *given))
        names = [str(wrapper.parameter_name) for wrapper in wrappers]
        if not isinstance(plan, ExpertsPlan) or len(set(names) & set(plan.names[:2])) < len(names):
            raise Declined("it does not adapt the weights of experts that moe computes")
        adapters = dict(zip(names, map(_factors, wrappers), strict=True))
        by_name = dict(zip(names, wrappers, strict=True))
        unmerged = functools.partial(_unmerged, [by_name.get(name) for name in plan.names[:2]])
        result = attempt(plan.health, plan.run_adapted, None, (adapters, unmerged, layer, *given))
        if result is None:
            raise Declined("its experts do not run on their kernel")
        return result


class _ParameterReader(nn.Module):
    """Stands for the experts, and returns a parameter as they would read it."""

    def forward(self, x: Tensor, name: str) -> Tensor:
        return x * getattr(self, name)


def _agrees_with_stock(patched: PatchedFunction, probe: Probe) -> bool:
    """Compares the two formulas on a copy of the wrapper that adapts a small parameter."""
    wrapper, [adapter] = probe.module, _active(probe.module)
    count, rank, sizes = wrapper.num_experts, 2, (3, 5)

    def parameter(*shape: int) -> nn.Parameter:
        return nn.Parameter(torch.randn(shape, generator=probe.generator, dtype=torch.float64), requires_grad=False)

    def holding(*shape: int) -> nn.Module:
        return nn.ModuleDict({adapter: nn.ParameterDict({"weight": parameter(*shape)})})

    base, weight = _ParameterReader(), parameter(count, *sizes)
    base.register_parameter(wrapper.parameter_name, weight)
    read, written = sizes[::-1] if _is_out_by_in(wrapper) else sizes
    double = copy.copy(wrapper)
    own = {"base_layer": base, "lora_A": holding(count * rank, read), "lora_B": holding(written, rank * count)}
    vars(double).update({name: {} for name in _torch.HOOK_TABLES}, _modules=wrapper._modules | own)
    x = parameter(1)
    with checking.against_stock():
        found = patched.stock(double, x, wrapper.parameter_name)
    return graph.agree(found, x * torch.baddbmm(weight, *_factors(double)))


class ExpertLoraPattern(Pattern):
    kernels = ("lora",)
    lookalike = ""

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return adapts_a_parameter(module)

    def signature(self, args: Args, kwargs: Kwargs) -> object:
        wrapper = args[0]
        return type(wrapper), len(_active(wrapper)), wrapper.num_experts, _is_out_by_in(wrapper), bool(kwargs)

    def examples(self, patched: PatchedFunction, module: nn.Module | None) -> list[list[Tensor]]:
        return [[torch.empty((2, 2), device="cpu")] * 3]

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Replacement:
        if (count := len(_active(probe.module))) != 1:
            raise Mismatch("several adapters are active" if count else "its adapter is merged, disabled or absent")
        if probe.kwargs or probe.module.num_experts == 1:
            raise Mismatch("it is called with keywords, or does not adapt stacked experts")
        if not _agrees_with_stock(patched, probe):
            raise Mismatch("its numbers differ from the kernel's formula")
        return ExpertLoraPlan()
