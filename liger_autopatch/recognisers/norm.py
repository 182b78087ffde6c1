"""RMSNorm and LayerNorm in any spelling, with or without weight, bias, groups and gate."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..dispatch.symbol import Plan, Recogniser, Symbol
from ..kernels import norms, runtime
from ..kernels.norms import Norm, NormVariant
from ..tracing import graph
from ..tracing.graph import Mismatch, Node
from ..tracing.probe import Probe
from ..tracing.stand_in import Path, follow

OPERATIONS = graph.SMOOTH | graph.REDUCING | {"view", "reshape", "flatten", "unflatten", "contiguous"}
SCALES = (1e-5, 1.0, 1e4)  # epsilon shows at the first, and anything that saturates at the last
ATEN_FASTER_BELOW = 2**23  # values; under this a call is bound by the host, where ATen's single operation is cheaper


class NormPlan(Plan):
    def __init__(
        self, norm: Norm, weight: Path | None, bias: Path | None, gate: int | None, is_one_operation: bool
    ) -> None:
        self.norm, self.weight, self.bias, self.gate, self.is_one_operation = norm, weight, bias, gate, is_one_operation
        variant = norm.variant
        self.kernel = "layer_norm" if variant.centered else "rms_norm"
        details = (
            "no weight" if weight is None else "1 + weight" if variant.weight_offset else "weight",
            variant.round_first and "rounded before the weight",
            bias and "bias",
            variant.groups > 1 and f"{variant.groups} groups",
            gate and f"{variant.gate_function} gate {'before' if variant.gate_first else 'after'}",
        )
        self.formula = f"{self.kernel}({', '.join(str(detail) for detail in details if detail)})"

    def parameters(self, module: Any) -> tuple[Any, Any]:
        return self.weight and follow(module, self.weight), self.bias and follow(module, self.bias)

    def run(self, *args: Any) -> Tensor:
        x, gate = args[1], None if self.gate is None else args[self.gate]
        weight, bias = self.parameters(args[0])
        runtime.require_launchable(x, weight, bias, gate)
        if self.is_one_operation and runtime.THRESHOLDS and x.numel() < ATEN_FASTER_BELOW:
            raise runtime.Declined("ATen's fused operation is as fast at this size")
        return norms.run(self.norm, x, weight, bias, gate)


def _candidates(nodes: list[Node], output: Node, width: int, gated: bool) -> Iterator[Norm]:
    reduction = next(node for node in nodes if node.op in graph.REDUCING)
    groups = max(width // reduction.inputs[0].value.shape[-1], 1)
    centered = any(node.op in ("sub", "layer_norm", "var") for node in nodes)
    stated = [node for node in nodes if node.op in ("add", "rms_norm", "layer_norm")]
    epsilons = [*sorted(value for value in graph.constants(stated) if value >= 0), 1e-5, 0.0]
    gates = itertools.product(("silu", "sigmoid"), (False, True)) if gated else [(None, False)]
    for (function, first), eps, offset in itertools.product(gates, epsilons, (0.0, 1.0)):
        yield Norm(NormVariant(False, offset, centered, groups, function, first), eps, output.value.dtype)


def _rounds_first(norm: Norm, output: Node, leaves: list[Any], values: dict[Node, Tensor]) -> bool:
    """Which of the two places to round is closer to stock. They differ only below fp32."""
    if leaves[0].value.dtype == torch.float32:
        return False
    narrow: dict[Any, Any] = {node: value.to(node.value.dtype) for node, value in values.items()}
    try:
        stock = graph.evaluate(output, dict(narrow), graph.as_recorded).float()
    except RuntimeError:  # a mix of dtypes that only the GPU's fused operation takes, and it does not round
        return False
    operands: list[Any] = [narrow.get(leaf) for leaf in leaves]
    late, early = (
        norms.reference(norm._replace(variant=dataclasses.replace(norm.variant, round_first=first)), *operands)
        for first in (False, True)
    )
    return bool((early - stock).abs().sum() < (late - stock).abs().sum())


class NormRecogniser(Recogniser):
    kernels = ("rms_norm", "layer_norm")
    lookalike = r"RMSNorm|Norm(Gated|1P)?$"

    def claims(self, symbol: Symbol, module: Any) -> bool:
        if module is None:
            return False
        parameters = list(itertools.islice(module.parameters(), 3))
        is_small = len(parameters) <= 2 and all(p.ndim <= 1 for p in parameters) and not hasattr(module, "out_features")
        is_leaf = not any(child._parameters or child._modules for child in module.children())
        named = re.search(self.lookalike, symbol.name) is not None
        return named or (
            is_small and is_leaf and not hasattr(module, "num_embeddings") and bool(parameters or not module._buffers)
        )

    def resembles(self, symbol: Symbol, module: Any) -> str | None:
        return super().resembles(symbol, module) and ("layer_norm" if "LayerNorm" in symbol.name else "rms_norm")

    def examples(self, symbol: Symbol, module: Any) -> list[list[Any]]:
        like = next(module.parameters(), None)
        like = torch.empty(getattr(module, "normalized_shape", 8)) if like is None else like
        x = torch.empty((2, 3, *like.shape[-1:]), dtype=like.dtype, device="cpu")
        return [[x] * (symbol.function.__code__.co_argcount - len(symbol.function.__defaults__ or ()) - 1)]

    def recognise(self, symbol: Symbol, probe: Probe) -> Plan:
        recording = probe.record()
        output = recording.only_output()
        nodes = graph.ancestors(output)
        x = recording.inputs.get(1)
        gates = [node for node in nodes if node.op == "input" and node is not x]
        parameters = [node for node in nodes if node.op == "parameter"]
        dtypes: set[Any] = {node.value.dtype for node in (*recording.inputs.values(), *parameters)} | {probe.autocast}
        graph.require_only(recording.nodes, OPERATIONS, dtypes)
        if x is None or x.value.ndim == 0 or not any(node.op in graph.REDUCING for node in nodes):
            raise Mismatch("it does not normalise its first argument")
        width = x.value.shape[-1]
        if len(gates) > 1 or len(parameters) > 2 - len(gates) or any(p.value.shape != (width,) for p in parameters):
            raise Mismatch("its parameters are not one weight and one bias as wide as a row")

        trials: list[tuple[Any, Tensor]] = []
        for scale in SCALES:
            values = {node: graph.random_like(node.value, probe.generator) for node in (x, *gates, *parameters)}
            values[x] *= scale
            trials.append((values, graph.evaluate(output, dict(values), graph.exactly)))
        for norm, ordered in itertools.product(
            _candidates(nodes, output, width, bool(gates)), itertools.permutations(parameters)
        ):
            weight, bias, gate = *(*ordered, None, None)[:2], gates[0] if gates else None
            leaves: list[Any] = [x, weight, bias, gate]
            exact = norm._replace(dtype=torch.float64)
            if all(graph.agree(norms.reference(exact, *map(given.get, leaves)), y) for given, y in trials):
                first = weight is not None and _rounds_first(norm, output, leaves, trials[1][0])
                norm = norm._replace(variant=dataclasses.replace(norm.variant, round_first=first))
                is_one_operation = sum(node.op not in ("input", "parameter") for node in nodes) == 1
                targets = [None if leaf is None else leaf.target for leaf in leaves[1:]]
                return NormPlan(norm, targets[0], targets[1], targets[2], is_one_operation)
        raise Mismatch("its numbers differ from those of every known formula")
