"""Records one call of a module or function for a pattern.

The pattern's signature covers the call's arguments. The probe collects guards for all else that the code reads.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core.trees import leaves_of, map_leaves, tensors_in
from .calls import GuardingSandbox
from .graph import KNOWN, Kwargs, Mismatch, Node
from .guards import Guards
from .library import PLAIN, is_atom
from .limits import PatternLimits
from .modules import output_width, weight_sizes
from .proxies import GuardSource
from .recorder import Recorder
from .recording import Abort, Recording
from .sandbox import Sandbox
from .session import Session, Stopped
from .sizes import Dim
from .traces import Trace, map_scalars, node_of


class Varying(NamedTuple):
    """A size that changes with the batch. Sizes with the same key are equal among the stand-ins."""

    key: Hashable


# From a tensor and its position among the arguments, if it has one, this gives the shape of its stand-in.
ShapeRule: TypeAlias = Callable[[Tensor, int | None], Sequence[int | Varying]]
_MOST_SYMBOLS = 3  # Each is a prime, so more of them in one tensor would make its stand-in large.


def same_rows(tensor: Tensor, position: int | None) -> list[int | Varying]:
    """All tensors have the same leading sizes, which vary. The last size of floating-point data is a fixed width."""
    width = tensor.shape[-1:] if tensor.is_floating_point() or tensor.is_complex() else ()
    return [*map(Varying, range(tensor.ndim - len(width))), *width]


def broadcast_rows(tensor: Tensor, position: int | None) -> list[int | Varying]:
    """Like `same_rows`, but the stand-ins broadcast as the real tensors do: ones stay, and equal sizes stay equal."""
    sizes = zip(tensor.shape, same_rows(tensor, position), strict=True)
    return [Varying(real) if isinstance(size, Varying) and real != 1 else real for real, size in sizes]


class _ProbeArguments:
    def __init__(self, sandbox: Sandbox, rule: ShapeRule, is_partial: bool) -> None:
        self.sandbox, self.rule, self.is_partial = sandbox, rule, is_partial
        self.equalities: list[str] = []  # conditions under which the real sizes are equal where the stand-ins' are
        self._symbols: dict[Hashable, str] = {}

    def admit(self, value: object, expression: str, position: int | None = None) -> object:
        if position == 0 and isinstance(value, nn.Module):
            return self.sandbox.admit(value, expression, "self", ())
        if isinstance(value, Tensor):
            return self._stand_in(value, expression, position)
        if is_atom(value):
            return value
        unknown = [leaf for leaf in leaves_of(value) if not isinstance(leaf, PLAIN)]
        if self.is_partial:  # Its guards are thrown away, so the items need no expression.
            return map_leaves(value, lambda x: self.admit(x, "None") if isinstance(x, Tensor) or is_atom(x) else None)
        if unknown:
            raise Abort(f"it is given a {type(unknown[0]).__name__}")
        return self.sandbox.admit(value, expression, "one of its arguments")

    def _stand_in(self, tensor: Tensor, expression: str, position: int | None) -> Tensor:
        recorder, dims = self.sandbox.recorder, list[Dim]()
        for dim, size in enumerate(self.rule(tensor, position)):
            real = f"{expression}.shape[{dim}]"
            if not isinstance(size, Varying):
                dims.append(Dim.constant(size))
                if size == 1 and self.rule is broadcast_rows:  # The signature does not cover leading sizes.
                    self.sandbox.guards.require(f"{real} == 1")
            elif sum(not known.is_constant for known in dims) >= _MOST_SYMBOLS and self.rule is same_rows:
                dims.append(Dim(2, None))
            else:
                if size.key in self._symbols:
                    self.equalities.append(f"{real} == {self._symbols[size.key]}")
                else:
                    self._symbols[size.key] = recorder.symbols.declare(real, tensor.shape[dim])
                dims.append(recorder.symbols.product(recorder.symbols.primes[self._symbols[size.key]]))
        zeros = torch.zeros([dim.size for dim in dims], dtype=tensor.dtype, device=recorder.device)
        trace = Trace(recorder.add_node("input", position, zeros, (), {}), None, tuple(dims))
        return self.sandbox.make_stand_in(GuardSource(self.sandbox, tensor, expression, "an argument"), zeros, trace)


class Probe:
    """One call, captured in the caller's thread so that it can be examined in another."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Kwargs) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.module: Any = args[0] if args and isinstance(args[0], nn.Module) else None
        self.guards, self._session = Guards(), Session()
        # Stand-ins are on the caller's GPU, since autocast's rules and the code's own branches differ by device.
        first = next(iter(tensors_in((args, kwargs))), None)
        self.device = first.device if type(first) is Tensor and first.is_cuda else torch.device("cpu")
        self.autocast = self._session.modes.autocast[self.device.type]
        self.has_gradients = torch.is_grad_enabled()
        self.generator = torch.Generator().manual_seed(0)

    def record(
        self, rule: ShapeRule = same_rows, *, operations: Set[str] = KNOWN, partial: bool = False,
        function: Callable[[Any, Tensor], object] | None = None, example: Tensor | None = None,
    ) -> Recording:  # fmt: skip
        """Records the call, or `function(module, example)` in the same modes. Raises Mismatch at any other operation.

        A partial recording is only a hint: it has no guards, unknown arguments become None, and it may stop early.
        """
        guards = Guards() if partial else self.guards
        args, kwargs = (self.args, self.kwargs) if example is None else ((self.module, example), {})
        limits = PatternLimits(operations, self._session.modes)
        recorder = Recorder(guards, self._widths(rule, args), self.device, limits)
        sandbox = GuardingSandbox(guards, recorder)

        def work() -> object:
            arguments = _ProbeArguments(sandbox, rule, partial)
            names = (
                [f"args[{i}]" for i in range(len(args))] if example is None else ["args[0]", guards.constant(example)]
            )
            given = [arguments.admit(value, names[i], i) for i, value in enumerate(args)]
            named = {name: arguments.admit(value, f"kwargs[{name!r}]") for name, value in kwargs.items()}
            try:
                result = self._session.call(sandbox, function or self.function, given, named)
            finally:
                for condition in arguments.equalities if recorder.symbols.compared else ():
                    guards.require(condition)
            return map_scalars(result, _as_result)

        output = self._session.run(sandbox, work)
        if isinstance(output, Stopped):
            if not partial:
                raise Mismatch(output.detailed or output.reason)
            reporting.debug(f"{type(self.module).__name__} is recorded up to where {output.reason}")
            output = None
        inputs = {node.target: node for node in recorder.nodes if node.op == "input" and node.target is not None}
        used = [*leaves_of(output), *(source for node in recorder.nodes for source in node.inputs)]
        if not partial and any(isinstance(x, Node) and x.op == "input" and x.target is None for x in used):
            raise Mismatch("it uses a tensor that it is given by keyword")
        facts = limits.reads_dtypes, limits.reads_sizes, limits.changes_autocast
        return Recording(recorder.nodes, inputs, output, *facts)

    def run_guarded(self, function: Callable[..., object], kwargs: Mapping[str, object]) -> object:
        """Really computes `function(**kwargs)`, to guard what it reads. This is for code that loops over tokens.

        `kwargs` are the call's own, with small tensors in the place of the real ones.
        """
        limits = PatternLimits(KNOWN, self._session.modes)
        sandbox = GuardingSandbox(self.guards, Recorder(self.guards, set(), self.device, limits))

        def work() -> object:
            others = {name: x for name, x in kwargs.items() if not (is_atom(x) or isinstance(x, Tensor))}
            named = {name: sandbox.admit(x, f"kwargs[{name!r}]", name) for name, x in others.items()}
            return self._session.call(sandbox, function, (), {**kwargs, **named}, records=False)

        result = self._session.run(sandbox, work)
        if isinstance(result, Stopped):
            raise Mismatch(result.detailed or result.reason)
        return result

    def _widths(self, rule: ShapeRule, args: Sequence[object]) -> set[int]:
        shapes = [rule(x, position) for position, x in enumerate(args) if isinstance(x, Tensor)]
        widths = {size for shape in shapes for size in shape if not isinstance(size, Varying)}
        if self.module is None:
            return widths
        return widths | weight_sizes(self.module) | {output_width(child) or 0 for child in self.module.modules()}


def _as_result(leaf: object) -> object:
    if (node := node_of(leaf)) is None and not is_atom(leaf):
        raise Abort("it returns something other than tensors and constants")
    return node or leaf
