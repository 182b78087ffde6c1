"""An activation that stock spells as several operations, such as `gelu_new` and squared ReLU."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Replacement
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.reporting import harmless
from . import operation
from .gating import describe, find_activation
from .kernels import ActivationVariant

STOCK_FASTER_BELOW = 2**22  # Below this many values, three stock operations cost less than one Triton launch.


class ActivationPlan(Replacement):
    kernel = "activation"

    def __init__(self, variant: ActivationVariant, dtype: torch.dtype, operations: int) -> None:
        self.variant, self.dtype, self.formula = variant, dtype, describe(variant)
        self.smallest = STOCK_FASTER_BELOW if operations <= 3 else 0

    def run(self, *args: Any) -> Tensor:
        x = args[1]
        runtime.require_launchable(x)
        if runtime.THRESHOLDS and x.numel() < self.smallest:
            raise runtime.Declined(harmless("stock's few operations are as fast at this size"))
        if not x.is_contiguous():
            raise runtime.Declined("the input is not contiguous, and the result must be laid out like it")
        return operation.run(self.variant, x, None, self.dtype)


def is_pointwise(patched: PatchedFunction, module: nn.Module) -> bool:
    """Whether the module has no state and names no reduction, as an activation does and a norm does not."""
    if module._parameters or module._buffers or module._modules or "Norm" in patched.name:
        return False
    methods = [
        inspect.unwrap(value)
        for cls in type(module).__mro__[:-2]
        for value in vars(cls).values()
        if inspect.isfunction(value)
    ]
    return not any(graph.REDUCING.intersection(method.__code__.co_names) for method in methods)


class ActivationPattern(Pattern):
    kernels = ("activation",)
    lookalike = r"Activation$|GELU"
    helps_decoding = False

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return is_pointwise(patched, module)

    def examples(self, patched: PatchedFunction, module: nn.Module | None) -> list[list[Tensor]]:
        return [[torch.empty((2, 3, 8), device="cpu")]]

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Replacement | None:
        recording = probe.record()
        operations = [node for node in recording.nodes if node.op not in ("input", "cast")]
        if len(operations) <= 1:
            return None
        output, x = recording.only_output(), recording.inputs.get(1)
        variant = x and x.value.ndim and len(recording.inputs) == 1 and find_activation(output, x)
        if not variant or any(node.op == "dropout" for node in operations):
            raise Mismatch("its numbers differ from those of every known activation")
        return ActivationPlan(variant, output.value.dtype, len(operations))
