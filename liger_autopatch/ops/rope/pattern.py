"""Rotary embedding of one or two tensors. The steps that prepare the cosine and sine tables are rerun as recorded."""

from __future__ import annotations

import dis
import inspect
import itertools
import re
import types
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.dispatch import exposure
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs, require_launchable
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Mismatch, Node, without_casts
from liger_autopatch.core.tracing.probe import Probe, broadcast_rows
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of, map_leaves
from . import operation
from .kernels import RopeVariant
from .operation import Rotation

OPERATIONS = graph.SELECTING | graph.COMPLEX | {"mul", "add", "sub", "neg", "cast", "cat", "stack", "transpose"}
_ROTATING = re.compile(r"rota|rope|freqs|\bcos|\bmul\b", re.IGNORECASE)
_ORDERS = ((False, False), (True, True), (True, False))


class RopePlan(Replacement):
    kernel = "rope"

    def __init__(
        self, recording: Recording, rotation: Rotation, data: list[Node], tables: list[Node], width: int
    ) -> None:
        self.rotation, self.tables, self.inputs = rotation, tables, recording.inputs
        self.positions = [node.target for node in data]
        self.returns_tuple = not isinstance(recording.output, Node)
        variant = rotation.variant
        details = (
            "adjacent pairs" if variant.adjacent_in else "halves",
            variant.adjacent_in != variant.adjacent_out and "written as halves",
            width != data[0].value.shape[-1] and "partial",
            variant.direction < 0 and "reversed",
            len(tables) == 1 and "complex",
            len(data) == 1 and "one tensor",
        )
        self.formula = f"rope({', '.join(detail for detail in details if isinstance(detail, str))})"

    def operands(self, args: Args) -> operation.Inputs[Tensor]:
        known = {node: args[position] for position, node in self.inputs.items()}
        cos, sin = _real([graph.evaluate(node, known) for node in self.tables])
        q, *k = [args[position] for position in self.positions]
        return operation.Inputs(q, k[0] if k else None, cos, sin)

    def run(self, *args: Any) -> object:
        require_launchable(args[self.positions[0]])
        operands = self.operands(args)
        require_launchable(*operands)
        q, k, cos, sin = operands
        if k is not None and _may_be_watched(q, k):
            for_keys = self.rotation._replace(dtypes=self.rotation.dtypes[1:])
            return operation.run(self.rotation, q, None, cos, sin).q, operation.run(for_keys, k, None, cos, sin).q
        rotated = operation.run(self.rotation, *operands)
        return rotated[: len(self.positions)] if self.returns_tuple else rotated.q


def _may_be_watched(q: Tensor, k: Tensor) -> bool:
    """Whether a gradient hook may lie before the rotation. If the loss reads only keys, one node for both would have
    autograd call the hooks on the queries' side with None."""
    if not torch.is_grad_enabled():
        return False
    is_hooked = exposure.LAYER_ARGUMENTS.get() is None or _torch.gradient_hooks_of(q) or _torch.gradient_hooks_of(k)
    return recompute.decide(_may_be_watched, bool(is_hooked))


def _real(tables: list[Tensor]) -> Sequence[Tensor]:
    """The cosines and the sines, which may be given as one complex table."""
    return torch.view_as_real(tables[0].resolve_conj()).unbind(-1) if len(tables) == 1 else tables


def _keeps_rows_apart(node: Node, x: Node) -> bool:
    """Whether it acts on the last axis alone. Numbers cannot show this along an axis of length one."""
    leading = x.value.ndim - 1
    if node.op == "transpose":
        return all(axis % node.value.ndim >= leading for axis in graph.constants([node]))
    if node.op == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        before = index[: index.index(...)] if ... in index else index[:leading]
        after = len(index) - index.index(...) - 1 if ... in index else 0
        return (
            all(item == slice(None) for item in before)
            and after <= node.args[0].value.ndim - leading
            and not node.sized
        )
    value = node.value if isinstance(node.value, Tensor) else node.value[0]
    return value.shape[:leading] == x.value.shape[:leading]


def _tables(outputs: list[Node], data: list[Node]) -> list[Node]:
    """The nodes by which queries and keys are multiplied. They must not depend on either."""
    tables: dict[Node, None] = {}
    for output, x in zip(outputs, data, strict=True):
        path = [node for node in graph.ancestors(output) if x in graph.ancestors(node)]
        graph.require_only(
            path, OPERATIONS, {node.value.dtype for node in graph.ancestors(output) if node.op == "input"}
        )
        if not all(_keeps_rows_apart(node, x) for node in path):
            raise Mismatch("it mixes positions or heads")
        tables.update((source, None) for node in path for source in node.inputs if source not in path)
    # The same table may be prepared once for queries and again for keys.
    distinct = {repr(_spelling(without_casts(node))): without_casts(node) for node in tables}
    prepared = [node for table in distinct.values() for node in graph.ancestors(table)]
    if any(node in data or node.sized or node.op == "dropout" for node in prepared):
        raise Mismatch("its tables depend on the queries, the keys or the batch's shape")
    if len(distinct) != 2 - any(node.value.is_complex() for node in distinct.values()):
        raise Mismatch("it does not use one cosine and one sine table")
    return list(distinct.values())


def _spelling(node: object) -> object:
    if not isinstance(node, Node):
        return node
    return node.target, map_leaves((node.args, list(node.kwargs.items())), _spelling)


class RopePattern(Pattern):
    kernels = ("rope",)
    helps_decoding = False
    lookalike = r"apply.*(rotary|rope)"

    def nominates(self, function: types.FunctionType) -> bool:
        code = function.__code__
        if not 3 <= code.co_argcount <= 8 or code.co_flags & (inspect.CO_VARKEYWORDS | inspect.CO_VARARGS):
            return False
        # Probing runs the function, so probe it only if its names suggest a rotation or its code multiplies.
        return bool(_ROTATING.search(" ".join((function.__name__, *code.co_names, *code.co_varnames)))) or any(
            step.opname == "BINARY_MULTIPLY" or step.argrepr == "*" for step in dis.get_instructions(code)
        )

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        first = args[0]
        if not isinstance(first, Tensor) or first.ndim < 3 or not first.is_floating_point():
            raise TypeError("not queries")
        return super().signature(args, kwargs)

    def examples(self, patched: PatchedFunction, module: nn.Module | None) -> list[list[Tensor]]:
        code = patched.function.__code__
        names = code.co_varnames[: code.co_argcount - len(patched.function.__defaults__ or ())]
        if not _ROTATING.search(" ".join((patched.name, *names))):  # It may not be meant for tensors at all.
            return []
        forms = (((2, 4, 3, 8), (2, 3, 8)), ((2, 4, 3, 8), (2, 3, 4)), ((2, 3, 4, 8), (2, 3, 4)), ((3, 4, 8), (3, 8)))
        return [[torch.empty(form[bool(re.search("cos|sin", name))], device="cpu") for name in names] for form in forms]

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Replacement:
        recording = probe.record(broadcast_rows)
        outputs = leaves_of(recording.output)
        data = [node for node in recording.inputs.values() if node.value.is_floating_point()][: len(outputs)]
        is_pair = len(outputs) == 1 or type(recording.output) is tuple
        is_pair &= len(data) == len(outputs) <= 2
        if not is_pair or not all(isinstance(y, Node) for y in outputs):
            raise Mismatch("it does not return one or two rotated tensors")
        if any(node.op == "dropout" for node in recording.nodes):
            raise Mismatch("it also runs dropout")
        tables = _tables(outputs, data)

        values = {node: graph.random_like(node.value, probe.generator) for node in (*data, *tables)}
        spelled = {repr(_spelling(table)): values[table] for table in tables}
        known = {node: spelled[key] for node in recording.nodes if (key := repr(_spelling(node))) in spelled} | values
        expected = [graph.evaluate(output, known, graph.exactly) for output in outputs]
        for ordered, order, per_pair, tail, direction in itertools.product(
            itertools.permutations(tables), _ORDERS, (False, True), (False, True), (1, -1)
        ):
            cos, sin = _real([values[table] for table in ordered])
            width = cos.shape[-1] * (1 + per_pair)
            variant = RopeVariant(*order, per_pair, tail, direction)
            if cos.shape != sin.shape or width % 2 or not 0 < width <= min(x.value.shape[-1] for x in data):
                continue
            if all(
                graph.agree(operation.reference(variant, values[x], cos, sin), y)
                for x, y in zip(data, expected, strict=True)
            ):
                last = outputs[0]
                while last.op == "cast":
                    last = last.args[0]
                rotation = Rotation(variant, tuple(y.value.dtype for y in outputs), last.op not in ("add", "sub"))
                return RopePlan(recording, rotation, data, list(ordered), width)
        raise Mismatch("its numbers differ from those of every known rotation")
