"""What an attention function computes, found from its operations and checked by its numbers in fp64."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_autopatch.batch.layout import KeyRanges
from liger_autopatch.core.runtime import matmul_dtype
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.bytecode import uses_of
from liger_autopatch.core.tracing.graph import Args, Kwargs, Mismatch, Node, Path
from liger_autopatch.core.tracing.guards import PLAIN
from liger_autopatch.core.tracing.probe import Probe, failure_of, linear_result, probing
from liger_autopatch.core.tracing.recorder import Recorder, operation_name
from liger_autopatch.core.tracing.sizes import Abort
from liger_autopatch.core.tracing.stand_in import Doubles
from liger_autopatch.core.trees import map_leaves
from liger_autopatch.integrations.attention import is_sdpa
from . import operation
from .launchers import kept_scale
from .operation import EmptyRows, Options

SDPA = "scaled_dot_product_attention"
# `max` is no smooth function, but a softmax may take its rows' largest from them.
_OWN = frozenset({"matmul", "bmm", "einsum", "permute", "softmax", "logsumexp", "max", "amax", SDPA})
_OPERATIONS = graph.SMOOTH | graph.SELECTING | graph.ARRANGING | _OWN | {"sum", "dropout"}
_SIZES = ((2, 5, 7), (3, 6, 4))  # batch, queries, keys: two, since `math.log` turns a size into a number unseen


class Formula(NamedTuple):
    options: Options
    sinks: Path | None  # from the module
    knows_empty_rows: bool  # whether `options.empty_rows` is what stock gives a query that sees no key
    weights_dtype: torch.dtype | None  # None if it returns no weights
    are_weights_after_sinks: bool
    calls_sdpa: bool

    def describe(self) -> str:
        options = self.options
        details = (
            options.softcap and f"cap {options.softcap:g}",
            self.sinks and "sinks",
            options.dropout and "dropout",
        )
        return f"attention({', '.join([f'scale {options.scale:.4g}', *filter(None, details)])})"  # type: ignore[list-item]


class _Recorder(Recorder):
    def __init__(self, hides_sizes: bool) -> None:
        super().__init__()
        self.hides_sizes = hides_sizes

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name, kwargs = operation_name(func), kwargs or {}
        if name in ("shape", "size") and not self.hides_sizes:
            return func(*args, **kwargs)
        if name not in _OWN or "out" in kwargs:
            return super().__torch_function__(func, types, args, kwargs)
        if name == "max" and type(kwargs.get("dim", args[-1])) is not int:
            raise Abort("it also runs max")
        if name != SDPA:
            return self.add(name, func, func(*args, **kwargs), args, kwargs)
        query, _, value = args[:3]  # A real call would draw random numbers, and cost cuDNN a plan.
        result = query.new_zeros((*query.shape[:-1], value.shape[-1]), dtype=matmul_dtype(query))
        return self.add(name, func, result, args, kwargs)


class _Trial:
    """One recording of the function, and its results on random inputs."""

    def __init__(self, probe: Probe, sizes: tuple[int, int, int]) -> None:
        self.probe, self.sizes = probe, sizes
        self.inputs, self.output, self.weights, nodes = self._record()
        self.nodes = graph.ancestors(self.output)
        if any(node.op == "dropout" and node not in self.nodes for node in nodes):
            raise Mismatch("it also runs dropout")
        if any(node.op == "input" and node.target > 4 for node in self.nodes):
            raise Mismatch("it adds a bias to its scores, or takes another tensor")
        dtypes = {node.value.dtype for node in self.inputs} | {probe.autocast or torch.float32}
        self.parameters = [node for node in self.nodes if node.op == "parameter"]
        graph.require_only(self.nodes, _OPERATIONS, dtypes | {node.value.dtype for node in self.parameters})
        self.values = {node: graph.random_like(node.value, probe.generator) for node in self.inputs[:3]}
        self.values |= {node: graph.random_like(node.value, probe.generator) for node in self.parameters}
        self.seed = torch.tensor([1, 2])

    def _record(self) -> tuple[list[Node], Node, Node | None, list[Node]]:
        probe, (batch, queries, keys), is_own = self.probe, self.sizes, is_sdpa(self.probe.function)  # type: ignore[arg-type]
        module, q, k, v, mask, *others = probe.args
        recorder = _Recorder(hides_sizes=not is_own)
        doubles = Doubles(recorder, probe.reads, probe.device, linear_result)

        def zeros(position: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return recorder.add("input", position, torch.zeros(shape, dtype=dtype, device=probe.device))

        def double(value: object) -> object:
            if isinstance(value, Tensor):  # such as a bias, which broadcasts like this
                return zeros(5, (1,) * value.ndim, value.dtype)
            if not isinstance(value, PLAIN):
                raise Mismatch(f"it is given a {type(value).__name__}")
            return value

        lengths = zip((1, 2, 3), (q, k, v), (queries, keys, keys), strict=True)
        given = [zeros(at, (batch, x.shape[1], length, x.shape[3]), x.dtype) for at, x, length in lengths]
        given += [] if mask is None else [zeros(4, (batch, 1, queries, keys), mask.dtype)]
        args = (*given, *[None] * (mask is None), *map_leaves(others, double))
        named = {name: map_leaves(value, double) for name, value in probe.kwargs.items()}
        try:
            probing.recorder = recorder
            with recorder, contextlib.nullcontext() if is_own else probe.reads.watching():
                result = probe.function(doubles.of_module(module, "m", ()), *args, **named)
            output, weights = recorder.as_nodes(result) if type(result) is tuple and len(result) == 2 else (None, None)
        except torch.OutOfMemoryError:
            raise
        except (Abort, Exception) as error:
            is_reason = isinstance(error, (Abort, Mismatch))
            if any(node.op == "input" and node.target > 4 for node in recorder.nodes):
                raise Mismatch("it adds a bias to its scores, or takes another tensor") from None
            raise Mismatch(str(error) if is_reason else failure_of(error)) from None
        finally:
            probing.recorder = None
            probe.reads.require_unchanged()
        if doubles.were_written():
            raise Mismatch("it has an effect besides its result")
        if not isinstance(output, Node) or not isinstance(weights, Node | None):
            raise Mismatch("it does not return its result and its weights")
        if output.value.dtype != matmul_dtype(given[2]) or (recorder.changes_autocast and probe.autocast):
            raise Mismatch("it chooses dtypes of its own")
        return recorder.as_nodes(given), output, weights, recorder.nodes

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
            # The mildest fill has to hide a key. Where it hides all, it has to absorb the scores and not overflow.
            hidden = (~allowed).double() * torch.finfo(torch.float16 if allowed.any(-1).all() else torch.float64).min
            known[mask] = allowed if mask.value.dtype == torch.bool else hidden
        return graph.evaluate(node, known, self._exactly)

    @property
    def sinks(self) -> Tensor | None:
        return self.values[self.parameters[0]].flatten() if self.parameters else None

    def agrees(self, options: Options, has_empty_rows: bool = False) -> bool:
        ranges, (q, k, v) = self.ranges(has_empty_rows), (self.values[node] for node in self.inputs[:3])
        if not any(node.op == "dropout" for node in self.nodes):
            options = options._replace(dropout=0.0)  # SDPA's own is not evaluated
        ours = operation.reference(options, q, k, v, ranges, self.sinks, self.seed)
        return graph.agree(ours, self.stock(self.output, ranges))

    def weights_agree(self, options: Options, sinks: Tensor | None) -> bool:
        assert self.weights is not None
        ranges, (q, k) = self.ranges(False), (self.values[node] for node in self.inputs[:2])
        stock = self.stock(self.weights, ranges)
        ours = operation.weights(options, q, k, ranges, sinks, self.seed)
        return ours.shape == stock.shape and torch.allclose(ours, stock, rtol=graph.TOLERANCE, atol=0)


def _candidates(trial: _Trial) -> Iterator[Options]:
    calls = [node for node in trial.nodes if node.op == SDPA]
    rates = [node.argument(1, "p", 0.5) for node in trial.nodes if node.op == "dropout"]
    rates += [node.argument(4, "dropout_p", 0.0) for node in calls]
    if len(rates) > 1 or (calls and any(node.op in graph.SMOOTH - {"cast"} for node in trial.nodes)):
        raise Mismatch("it runs dropout twice, or does arithmetic around SDPA")
    numbers = [x for x in graph.constants([node for node in trial.nodes if node.op in ("mul", "div", SDPA)]) if x]
    numbers += [1 / x for x in numbers]
    products = [a * b for a, b in itertools.combinations_with_replacement(numbers, 2)]
    scales = dict.fromkeys([*numbers, trial.inputs[0].value.shape[-1] ** -0.5, 1.0, *products])
    caps: list[Any] = numbers if any(node.op == "tanh" for node in trial.nodes) else [None]
    for scale, cap in itertools.product(scales, caps):
        if scale > 0 and (cap is None or cap > 0):
            yield Options(scale, cap, float(sum(rates)))


def _guard_code(probe: Probe) -> None:
    function: Any = probe.function
    if not is_sdpa(function):
        return probe.reads.add_code(function, probe.module)
    # transformers' own reads the environment and the sizes only to choose among ways to the same values.
    for root, *_ in uses_of(function.__code__, ()).chains:
        if root in function.__globals__:
            probe.reads.add_global(function.__globals__, root)


def find_formula(probe: Probe) -> Formula:
    """For a call `(module, q, k, v, mask, ...)`, in a thread of its own."""
    _guard_code(probe)
    autocast = torch.autocast(probe.device.type, probe.autocast) if probe.autocast else contextlib.nullcontext()
    with torch.set_grad_enabled(probe.grad_enabled), autocast:
        trials = [_Trial(probe, sizes) for sizes in _SIZES]
    trial, heads = trials[0], probe.args[1].shape[1]
    if heads % probe.args[2].shape[1] or [node.value.numel() for node in trial.parameters] not in ([], [heads]):
        raise Mismatch("it has parameters other than one sink for each head, or shares its keys unevenly")
    options = next((x for x in _candidates(trial) if all(each.agrees(x) for each in trials)), None)
    if options is None:
        raise Mismatch("its numbers differ from those of attention with a scale, a cap and sinks")
    empty_rows = next((x for x in EmptyRows if trial.agrees(options._replace(empty_rows=x), True)), None)
    options = options if empty_rows is None else options._replace(empty_rows=empty_rows)
    is_after_sinks = trial.weights is None or trial.weights_agree(options, trial.sinks)
    if not is_after_sinks and not trial.weights_agree(options, None):
        raise Mismatch("its second result is not its weights")
    sinks = trial.parameters[0].target if trial.parameters else None
    weights_dtype = None if trial.weights is None else trial.weights.value.dtype
    calls_sdpa = any(node.op == SDPA for node in trial.nodes)
    return Formula(options, sinks, empty_rows is not None, weights_dtype, is_after_sinks, calls_sdpa)
