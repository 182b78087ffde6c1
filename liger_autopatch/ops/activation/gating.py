"""Finds an activation, alone or gating another value, in a recording. MLPs, experts and activations share this."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch

from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Node, without_casts
from . import operation
from .functions import FUNCTIONS, OPERATIONS
from .kernels import ActivationVariant, GatePacking

graph.KNOWN.update(OPERATIONS)  # The recorder stops at any operation that it has not been told of.
_POINTWISE = graph.SMOOTH | OPERATIONS
_FUNCTIONS = [name for name, function in FUNCTIONS.items() if function.is_recognised]


class Gating(NamedTuple):
    variant: ActivationVariant
    product: Node
    gate: Node  # the gate, or the tensor that packs gate and up
    up: Node | None

    @property
    def kernel(self) -> str:
        return FUNCTIONS[self.variant.function].gated_kernel


def describe(variant: ActivationVariant) -> str:
    details = (
        variant.is_packed and variant.packing.value,
        variant.slope != 1 and f"slope {variant.slope}",
        (variant.gate_limit is not None or variant.up_limit is not None) and "clamped",
        variant.up_offset and f"up + {variant.up_offset}",
    )
    formula = f"{variant.function}(x)" if variant.packing is GatePacking.UNGATED else f"{variant.function}(gate) * up"
    return ", ".join([formula, *(str(detail) for detail in details if detail)])


def find_activation(output: Node, x: Node) -> ActivationVariant | None:
    """The activation that takes `x` to `output`, if that is all that lies between them."""
    nodes = graph.ancestors(output, stop=(x,))
    for node in nodes:
        # An operation such as relu must act on `x` itself. Otherwise its kink could lie beyond the points tried below.
        may_have_kink = node.op in OPERATIONS - graph.SMOOTH
        is_kinked_elsewhere = may_have_kink and without_casts(node.args[0]) is not without_casts(x)
        if "rounding_mode" in node.kwargs:
            return None
        if node.op not in _POINTWISE or is_kinked_elsewhere or node.value.dtype not in (x.value.dtype, torch.float32):
            return None
    sizes = torch.logspace(-4, 5, 73, dtype=torch.float64, device="cpu")
    points = torch.cat((sizes, -sizes))
    y = graph.evaluate(output, {x: points}, graph.exactly)
    slopes = [ActivationVariant("silu", GatePacking.UNGATED, slope) for slope in graph.constants(nodes)]
    for variant in [*(ActivationVariant(name, GatePacking.UNGATED) for name in _FUNCTIONS), *slopes]:
        expected = operation.reference(variant, points)
        if ((y - expected).abs() <= graph.TOLERANCE * (points.abs() + expected.abs())).all():
            return variant
    return None


def _bounds(node: Node) -> tuple[object, object] | None:
    if node.op == "clamp" and len(node.inputs) == 1:
        return node.argument(1, "min"), node.argument(2, "max")
    return (None, node.argument(1, "max")) if node.op == "clamp_max" and len(node.inputs) == 1 else None


def _with_limits(variant: ActivationVariant, gate: Node, up: Node) -> tuple[ActivationVariant, Node, Node]:
    """Take the clamps and the offset that the kernel knows off the two operands."""
    if (bounds := _bounds(gate)) and bounds[0] is None and isinstance(bounds[1], (int, float)):
        variant, gate = dataclasses.replace(variant, gate_limit=float(bounds[1])), without_casts(gate.args[0])
    if up.op == "add" and len(up.inputs) == 1 and len(up.args) == 2 and not up.kwargs:
        variant, up = dataclasses.replace(variant, up_offset=graph.constants([up])[0]), without_casts(up.inputs[0])
    if (bounds := _bounds(up)) and isinstance(bounds[1], (int, float)) and bounds[0] == -bounds[1] and bounds[1] > 0:
        variant, up = dataclasses.replace(variant, up_limit=float(bounds[1])), without_casts(up.args[0])
    return variant, gate, up


def _packing(gate: Node, up: Node) -> tuple[GatePacking, Node] | None:
    """How the two are cut from one tensor, found by cutting up a tensor of distinct numbers."""
    packed = gate
    while packed.op in graph.SELECTING and len(packed.inputs) == 1:
        packed = packed.inputs[0]
    path = graph.ancestors(up, stop=(packed,))
    if packed is gate or not path or any(node.op not in graph.SELECTING for node in path):
        return None
    numbers = torch.arange(1, packed.value.numel() + 1, dtype=torch.float64, device="cpu").view(packed.value.shape)
    parts = [graph.evaluate(node, {packed: numbers}, graph.exactly) for node in (gate, up)]
    for packing in (GatePacking.GATE_FIRST, GatePacking.UP_FIRST, GatePacking.INTERLEAVED):
        if numbers.shape[-1] % 2 == 0 and all(map(torch.equal, operation.unpack(packing, numbers), parts)):
            return packing, packed
    return None


def find_gating(nodes: list[Node]) -> Gating | None:
    for product in nodes:
        if product.op != "mul" or len(product.inputs) != 2:
            continue
        for activated, up in (product.inputs, product.inputs[::-1]):
            if activated.value.shape != up.value.shape:
                continue
            for gate in graph.ancestors(activated)[1:24]:
                if not isinstance(gate.value, torch.Tensor) or (variant := find_activation(activated, gate)) is None:
                    continue
                variant, gate, up = _with_limits(variant, without_casts(gate), without_casts(up))
                packing, source = _packing(gate, up) or (GatePacking.SEPARATE, gate)
                variant = dataclasses.replace(variant, packing=packing)
                return Gating(variant, product, source, None if variant.is_packed else up)
    return None
