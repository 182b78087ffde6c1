"""What an attention function computes, found from its operations and checked by its numbers in fp64."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_autopatch.batch.layout import KeyRanges
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Args, Kwargs, Mismatch, Node, Path
from liger_autopatch.core.tracing.probe import Probe, Varying
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import tensors_in
from liger_autopatch.integrations.attention import is_sdpa
from . import operation
from .launchers import kept_scale
from .operation import EmptyRows, Options

SDPA = "scaled_dot_product_attention"
# `max` is not smooth, but a softmax may subtract each row's maximum. The only condition for `where` is the mask.
_OWN = frozenset({"matmul", "bmm", "einsum", "permute", "softmax", "logsumexp", "max", "amax", "where", SDPA})
_OPERATIONS = graph.SMOOTH | graph.SELECTING | graph.ARRANGING | _OWN | {"sum", "dropout"}
_TAKES_MORE = "it takes another tensor than a bias for its scores"


class AttentionFormula(NamedTuple):
    options: Options
    sinks: Path | None  # the path from the module to its attention sinks
    knows_empty_rows: bool  # whether `options.empty_rows` is what stock gives a query that sees no key
    weights_dtype: torch.dtype | None  # None if it returns no weights
    are_weights_after_sinks: bool
    calls_sdpa: bool
    bias: int | None = None  # the position of the argument that it adds to the scores

    def describe(self) -> str:
        options = self.options
        details = (
            options.softcap and f"cap {options.softcap:g}",
            self.sinks and "sinks",
            self.bias and "bias",
            options.dropout and "dropout",
        )
        return f"attention({', '.join([f'scale {options.scale:.4g}', *filter(None, details)])})"  # type: ignore[list-item]


def _record(probe: Probe) -> Recording:
    # transformers' SDPA function reads sizes only to choose among equivalent calls, so it may see fixed ones.
    is_trusted = is_sdpa(probe.function)  # type: ignore[arg-type]
    batch, queries, keys = (2, 5, 7) if is_trusted else map(Varying, ("batch", "queries", "keys"))

    def shape_of(x: Tensor, position: int | None) -> list[int | Varying]:
        if position in (1, 2, 3):
            return [batch, x.shape[1], queries if position == 1 else keys, x.shape[3]]
        if position == 4 or x.ndim == 4:
            return [batch, 1 if position == 4 else probe.args[1].shape[1], queries, keys]
        return [1] * x.ndim

    try:
        return probe.record(shape_of, operations=graph.KNOWN | _OWN)
    except Mismatch:
        if tensors_in((probe.args[5:], probe.kwargs)):
            raise Mismatch(_TAKES_MORE) from None
        raise


class _RecordedAttention:
    """A recording of the function, and its results on random inputs."""

    def __init__(self, probe: Probe) -> None:
        recording = _record(probe)
        self.inputs = [node for position, node in recording.inputs.items() if position <= 4]
        (batch, _, queries, _), keys = self.inputs[0].value.shape, self.inputs[1].value.shape[2]
        self.sizes = batch, queries, keys
        is_pair = type(recording.output) is tuple and len(recording.output) == 2
        output, weights = recording.output if is_pair else (None, None)
        if not isinstance(output, Node) or not isinstance(weights, Node | None):
            raise Mismatch("it does not return its result and its weights")
        dtype = self.inputs[2].value.dtype
        dtype = dtype if dtype == torch.float64 else probe.autocast or dtype
        if output.value.dtype != dtype or (recording.changes_autocast and probe.autocast):
            raise Mismatch("it chooses dtypes of its own")
        self.output, self.weights, self.nodes = output, weights, graph.ancestors(output)
        for node in recording.nodes:
            is_stray_dropout = node.op == "dropout" and node not in self.nodes
            if is_stray_dropout or (node.op == "max" and type(node.argument(1, "dim")) is not int):
                raise Mismatch(f"it also runs {node.op}")
        self.biases = [node for node in self.nodes if node.op == "input" and node.target > 4]
        if [(x.value.ndim, x.value.is_floating_point()) for x in self.biases] not in ([], [(4, True)]):
            raise Mismatch(_TAKES_MORE)
        dtypes = {node.value.dtype for node in (*self.inputs, *self.biases)} | {probe.autocast or torch.float32}
        self.parameters = [node for node in self.nodes if node.op == "parameter"]
        graph.require_only(self.nodes, _OPERATIONS, dtypes | {node.value.dtype for node in self.parameters})
        self.values = {node: graph.random_like(node.value, probe.generator) for node in self.inputs[:3]}
        self.values |= {node: graph.random_like(node.value, probe.generator) for node in self.parameters + self.biases}
        self.seed = torch.tensor([1, 2])

    def ranges(self, has_empty_rows: bool) -> KeyRanges:
        batch, queries, keys = self.sizes
        place = torch.arange(batch * queries).view(batch, queries)
        if len(self.inputs) == 3:
            return KeyRanges(place * 0, place * 0 + keys, keys)
        first = place % 3
        end = (first + 1 + place * 5 % keys).clamp(max=keys)
        return KeyRanges(first, torch.where((place % 4 == 1) & has_empty_rows, first, end), keys)

    def _exactly(self, node: Node, args: Args, kwargs: Kwargs) -> object:
        if node.op == "dropout":
            rate = node.argument(1, "p", 0.5)
            return args[0] * operation.kept(self.seed, args[0].shape, rate) * kept_scale(rate)
        return graph.exactly(node, args, {**kwargs, "dropout_p": 0.0} if node.op == SDPA else kwargs)

    def stock(self, node: Node, ranges: KeyRanges) -> Tensor:
        known: dict[Node, Any] = dict(self.values)
        for mask in self.inputs[3:]:
            key = torch.arange(ranges.keys)
            allowed = (key >= ranges.first[:, None, :, None]) & (key < ranges.end[:, None, :, None])
            # fp16's minimum is the weakest fill that must hide a key. An empty row needs one that absorbs its scores.
            hidden = (~allowed).double() * torch.finfo(torch.float16 if allowed.any(-1).all() else torch.float64).min
            known[mask] = allowed if mask.value.dtype == torch.bool else hidden
        return graph.evaluate(node, known, self._exactly)

    @property
    def sinks(self) -> Tensor | None:
        return self.values[self.parameters[0]].flatten() if self.parameters else None

    @property
    def bias(self) -> Tensor | None:
        return self.values[self.biases[0]] if self.biases else None

    def agrees(self, options: Options, has_empty_rows: bool = False) -> bool:
        ranges, (q, k, v) = self.ranges(has_empty_rows), (self.values[node] for node in self.inputs[:3])
        if not any(node.op == "dropout" for node in self.nodes):
            options = options._replace(dropout=0.0)  # SDPA's own dropout is not evaluated.
        ours = operation.reference(options, q, k, v, ranges, self.sinks, self.bias, self.seed)
        return graph.agree(ours, self.stock(self.output, ranges))

    def weights_agree(self, options: Options, sinks: Tensor | None) -> bool:
        assert self.weights is not None
        ranges, (q, k) = self.ranges(False), (self.values[node] for node in self.inputs[:2])
        stock = self.stock(self.weights, ranges)
        ours = operation.weights(options, q, k, ranges, sinks, self.seed, self.bias)
        return ours.shape == stock.shape and torch.allclose(ours, stock, rtol=graph.TOLERANCE, atol=0)


def _candidates(recorded: _RecordedAttention) -> Iterator[Options]:
    calls = [node for node in recorded.nodes if node.op == SDPA]
    rates = [node.argument(1, "p", 0.5) for node in recorded.nodes if node.op == "dropout"]
    rates += [node.argument(4, "dropout_p", 0.0) for node in calls]
    if len(rates) > 1 or (calls and any(node.op in graph.SMOOTH - {"cast"} for node in recorded.nodes)):
        raise Mismatch("it runs dropout twice, or does arithmetic around SDPA")
    numbers = [x for x in graph.constants([node for node in recorded.nodes if node.op in ("mul", "div", SDPA)]) if x]
    numbers += [1 / x for x in numbers]
    pairs = [a * b for a, b in itertools.combinations_with_replacement(numbers, 2)]
    scales = dict.fromkeys([*numbers, recorded.inputs[0].value.shape[-1] ** -0.5, 1.0, *pairs])
    caps: list[Any] = numbers if any(node.op == "tanh" for node in recorded.nodes) else [None]
    for scale, cap in itertools.product(scales, caps):
        if scale > 0 and (cap is None or cap > 0):
            yield Options(scale, cap, float(sum(rates)))


def find_formula(probe: Probe) -> AttentionFormula:
    """The formula of a call `(module, q, k, v, mask, ...)`. Call this in a thread of its own."""
    recorded, heads = _RecordedAttention(probe), probe.args[1].shape[1]
    if heads % probe.args[2].shape[1] or [node.value.numel() for node in recorded.parameters] not in ([], [heads]):
        raise Mismatch("it has parameters other than one sink for each head, or shares its keys unevenly")
    options = next(filter(recorded.agrees, _candidates(recorded)), None)
    if options is None:
        raise Mismatch("its numbers differ from those of attention with a scale, a cap, a bias and sinks")
    # With a bias, what a query that sees no key gets comes from rounding, and depends on the backend.
    bias, kinds = (recorded.biases[0].target, []) if recorded.biases else (None, list(EmptyRows))
    empty_rows = next((x for x in kinds if recorded.agrees(options._replace(empty_rows=x), True)), None)
    options = options if empty_rows is None else options._replace(empty_rows=empty_rows)
    is_after_sinks = recorded.weights is None or recorded.weights_agree(options, recorded.sinks)
    if not is_after_sinks and not recorded.weights_agree(options, None):
        raise Mismatch("its second result is not its weights")
    sinks = recorded.parameters[0].target if recorded.parameters else None
    weights_dtype = None if recorded.weights is None else recorded.weights.value.dtype
    calls_sdpa = any(node.op == SDPA for node in recorded.nodes)
    return AttentionFormula(options, sinks, empty_rows is not None, weights_dtype, is_after_sinks, calls_sdpa, bias)
