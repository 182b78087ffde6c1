"""RMSNorm and LayerNorm in any spelling, with or without weight, bias, groups and gate."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.core import recompute, runtime
from liger_autopatch.core.dispatch import exposure
from liger_autopatch.core.dispatch.children import patched_forward
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Replacement
from liger_autopatch.core.dispatch.scope import require_launchable
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Mismatch, Node, Path
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.ops.activation.pattern import is_pointwise
from liger_autopatch.reporting import harmless
from . import operation
from .launchers import Norm, NormVariant
from .operation import Copies

_ALIASING = frozenset({"view", "reshape", "flatten", "unflatten", "contiguous", "cast"})
OPERATIONS = graph.SMOOTH | graph.REDUCING | _ALIASING
SCALES = (1e-5, 1.0, 1e4)  # Epsilon shows at the first scale, and anything that saturates at the last.
ATEN_FASTER_BELOW = 2**23  # Below this many values a call is CPU-bound, and ATen's one operation is cheaper.


class _Leaves(NamedTuple):
    """A recording's inputs and parameters, in the order of `operation.reference`."""

    x: Node
    weight: Node | None
    bias: Node | None
    gate: Node | None

    def values(self, known: dict[Node, Tensor]) -> operation.Inputs[Tensor]:
        return operation.Inputs(
            known[self.x], *[known[leaf] if leaf else None for leaf in (self.weight, self.bias, self.gate)]
        )


def _saves_itself(recording: Recording, leaf: Node) -> bool:
    """Whether stock's backward keeps this very tensor, rather than only a cast or a function of it."""
    for user in recording.users(leaf):
        if user.value.dtype != leaf.value.dtype and user.op != "mul":
            continue
        is_product = user.op in ("mul", "div") and len(user.inputs) == 2
        is_fused = user.op == "layer_norm" or (user.op == "rms_norm" and user.value.dtype == torch.float32)
        if is_product or is_fused or user.op in ("pow", "square", "var", "silu"):
            return True
        if user.op in _ALIASING and _saves_itself(recording, user):
            return True
    return False


def _has_rows_across(x: Tensor) -> bool:
    """Whether another axis is denser in memory than the last. Later views and dropout masks depend on that."""
    step = x.stride(-1)
    return (
        step > 1
        and x.shape[-1] > 1
        and any(size > 1 and 0 < stride < step for size, stride in zip(x.shape, x.stride(), strict=True))
    )


def _makes_contiguous(node: Node) -> bool:
    if node.op == "rms_norm":  # PyTorch does not promise a layout here, so this release is asked.
        return torch.rms_norm(torch.ones(2, 2, device="cpu").T, (2,)).is_contiguous()
    return node.op in ("layer_norm", "contiguous")


class NormPlan(Replacement):
    def __init__(self, norm: Norm, recording: Recording, leaves: _Leaves, is_one_operation: bool) -> None:
        x, weight, bias, gate = leaves
        self.norm, self.is_one_operation = norm, is_one_operation
        # Pointwise operations keep their input's layout, so stock's result does unless a step makes it contiguous.
        self.keeps_layout = not any(map(_makes_contiguous, recording.nodes))
        self.weight: Path | None = weight.target if weight else None
        self.bias: Path | None = bias.target if bias else None
        self.gate: int | None = gate.target if gate else None  # its position among the arguments
        self.copies = Copies(*[leaf is not None and not _saves_itself(recording, leaf) for leaf in (x, weight, gate)])
        self._copies_without_x = self.copies._replace(x=False)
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

    def parameters(self, module: nn.Module) -> tuple[Tensor | None, Tensor | None]:
        """The weight and the bias."""
        return follow(module, self.weight) if self.weight else None, follow(module, self.bias) if self.bias else None

    def copies_for(self, x: Tensor | None) -> Copies:
        is_needless = self.copies.x and not exposure.may_change(x)
        return self._copies_without_x if is_needless else self.copies

    def run(self, *args: Any) -> Tensor:
        x, gate = args[1], None if self.gate is None else args[self.gate]
        weight, bias = self.parameters(args[0])
        require_launchable(x, weight, bias, gate)
        is_across = (self.keeps_layout and _has_rows_across(x)) or (gate is not None and _has_rows_across(gate))
        if recompute.decide(_has_rows_across, is_across):
            raise runtime.Declined(
                "the values of a row are not adjacent in memory, and stock's result may keep that layout"
            )
        if self.is_one_operation and runtime.THRESHOLDS and x.numel() < ATEN_FASTER_BELOW:
            raise runtime.Declined(harmless("ATen's fused operation is as fast at this size"))
        copies = self.copies_for(x) if torch.is_grad_enabled() else self.copies
        return operation.run(self.norm, x, weight, bias, gate, copies, self.keeps_layout)


def _candidates(nodes: list[Node], output: Node, width: int, gated: bool) -> Iterator[Norm]:
    reduction = next(node for node in nodes if node.op in graph.REDUCING)
    groups = max(width // reduction.inputs[0].value.shape[-1], 1)
    centered = any(node.op in ("sub", "layer_norm", "var") for node in nodes)
    stated = [node for node in nodes if node.op in ("add", "rms_norm", "layer_norm")]
    epsilons = [*sorted(value for value in graph.constants(stated) if value >= 0), 1e-5, 0.0]
    gates = itertools.product(("silu", "sigmoid"), (False, True)) if gated else [(None, False)]
    for (function, first), eps, offset in itertools.product(gates, epsilons, (0.0, 1.0)):
        yield Norm(NormVariant(False, offset, centered, groups, function, first), eps, output.value.dtype)


def _rounds_first(norm: Norm, output: Node, leaves: _Leaves, values: dict[Node, Tensor]) -> bool:
    """Whether rounding before the weight is closer to stock than rounding after it. In fp32 they are the same."""
    if leaves.x.value.dtype == torch.float32:
        return False
    narrow = {node: value.to(node.value.dtype) for node, value in values.items()}
    try:
        stock = graph.evaluate(output, dict(narrow), graph.as_recorded).float()
    except RuntimeError:  # Only the GPU's fused operation takes this mix of dtypes, and it does not round.
        return False
    operands = leaves.values(narrow)
    late, early = (
        operation.reference(norm._replace(variant=dataclasses.replace(norm.variant, round_first=first)), *operands)
        for first in (False, True)
    )
    return bool((early - stock).abs().sum() < (late - stock).abs().sum())


class NormPattern(Pattern):
    kernels = ("rms_norm", "layer_norm")
    helps_decoding = False
    lookalike = r"RMSNorm|Norm(Gated|1P)?$"

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        if is_pointwise(patched, module):
            return False
        parameters = list(itertools.islice(module.parameters(), 3))
        is_small = len(parameters) <= 2 and all(p.ndim <= 1 for p in parameters) and not hasattr(module, "out_features")
        is_leaf = not any(child._parameters or child._modules for child in module.children())
        named = re.search(self.lookalike, patched.name) is not None
        return named or (
            is_small and is_leaf and not hasattr(module, "num_embeddings") and bool(parameters or not module._buffers)
        )

    def resembles(self, patched: PatchedFunction, module: nn.Module | None) -> str | None:
        return super().resembles(patched, module) and ("layer_norm" if "LayerNorm" in patched.name else "rms_norm")

    def examples(self, patched: PatchedFunction, module: nn.Module | None) -> list[list[Tensor]]:
        like: Tensor | None = None if module is None else next(module.parameters(), None)
        like = torch.empty(getattr(module, "normalized_shape", 8)) if like is None else like
        x = torch.empty((2, 3, *like.shape[-1:]), dtype=like.dtype, device="cpu")
        return [[x] * (patched.function.__code__.co_argcount - len(patched.function.__defaults__ or ()) - 1)]

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Replacement:
        recording = probe.record()
        output = recording.only_output()
        nodes = graph.ancestors(output)
        x = recording.inputs.get(1)
        gates = [node for node in nodes if node.op == "input" and node is not x]
        parameters = [node for node in nodes if node.op == "parameter"]
        dtypes = {node.value.dtype for node in (*recording.inputs.values(), *parameters)} | {
            probe.autocast or torch.float32
        }
        graph.require_only(recording.nodes, OPERATIONS, dtypes)
        if x is None or x.value.ndim == 0 or not any(node.op in graph.REDUCING for node in nodes):
            raise Mismatch("it does not normalise its first argument")
        width = x.value.shape[-1]
        if len(gates) > 1 or len(parameters) > 2 - len(gates) or any(p.value.shape != (width,) for p in parameters):
            raise Mismatch("its parameters are not one weight and one bias as wide as a row")

        trials: list[tuple[dict[Node, Tensor], Tensor]] = []
        for scale in SCALES:
            values = {node: graph.random_like(node.value, probe.generator) for node in (x, *gates, *parameters)}
            values[x] *= scale
            trials.append((values, graph.evaluate(output, dict(values), graph.exactly)))
        for norm, ordered in itertools.product(
            _candidates(nodes, output, width, bool(gates)), itertools.permutations(parameters)
        ):
            weight, bias, *_ = *ordered, None, None
            leaves = _Leaves(x, weight, bias, gates[0] if gates else None)
            exact = norm._replace(dtype=torch.float64)
            if all(graph.agree(operation.reference(exact, *leaves.values(given)), y) for given, y in trials):
                first = weight is not None and _rounds_first(norm, output, leaves, trials[1][0])
                norm = norm._replace(variant=dataclasses.replace(norm.variant, round_first=first))
                operations = sum(node.op not in ("input", "parameter") for node in nodes)
                # If the dtype changes, autocast runs casts around the operation, and our kernel saves those.
                is_one_operation = operations == 1 and norm.dtype == x.value.dtype
                return NormPlan(norm, recording, leaves, is_one_operation)
        raise Mismatch("its numbers differ from those of every known formula")


def is_norm(module: nn.Module | None) -> bool:
    """Whether the module could be a norm. Only its plan for a call says whether it is one."""
    patched = patched_forward(module)
    return patched is not None and any(
        isinstance(finder.pattern, NormPattern) for finder in DISPATCHERS[patched].claims(module)
    )
