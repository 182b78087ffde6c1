"""Runs a function on tiny stand-ins for its arguments and gives back the recording."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core.runtime import matmul_dtype
from liger_autopatch.core.trees import leaves_of, map_leaves
from .graph import Kwargs, Mismatch, Node, Path
from .guards import PLAIN
from .outside import Reads
from .recorder import Recorder
from .sizes import Abort
from .stand_in import ChildResult, Doubles

T = TypeVar("T")


class _Probing(threading.local):
    recorder: Recorder | None = None


probing = _Probing()


class Call(NamedTuple):
    """A call of a Python function, in the recording of a whole layer."""

    function: object
    owner: Path  # the descendant in which it ran
    arguments: list[Node | None]  # the positional ones; None for what is not a tensor
    nodes: list[Node]  # that it computed
    result: Node | None


class Store(NamedTuple):
    """A layer's write to its KV cache."""

    place: Path | int  # the layer's index in the cache, or the attribute that holds it
    values: list[Node]  # the keys and the values


@dataclass
class Recording:
    nodes: list[Node]
    inputs: dict[int, Node]  # by position among the arguments
    output: Any  # nodes in the shape of the result; None if the probe stopped early
    reads_dtypes: bool
    reads_sizes: bool
    changes_autocast: bool
    calls: Sequence[Call] = ()
    cache_key: int | str | None = None  # the argument that is a KV cache
    store: Store | None = None
    written: str | None = None  # a container among the arguments that the code stores tensors in

    def users(self, node: Node) -> list[Node]:
        return [other for other in self.nodes if node in other.inputs]

    def steps(self) -> list[object]:
        """Each operation with its constants, except for those that are known to be the batch's sizes."""
        return [
            (node.op, node.sized or [leaf for leaf in node.leaves() if not isinstance(leaf, Node)])
            for node in self.nodes
        ]

    def only_output(self) -> Node:
        if not isinstance(self.output, Node):
            raise Mismatch("it does not return one tensor")
        return self.output


def in_fresh_thread(work: Callable[[], T]) -> T:
    """Checkpointing, `inference_mode`, default devices and the like are per thread, and must not see this work."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="liger-autopatch")
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def failure_of(error: BaseException) -> str:
    return reporting.with_cause("it does not run on stand-ins for its tensors", error)


def output_width(child: nn.Module | None) -> int | None:
    """The width of a linear layer of any make, or None for another module."""
    width = getattr(child, "out_features", None) or getattr(child, "nf", None)
    return width if isinstance(width, int) else None


def linear_result(child: nn.Module, x: Tensor, arguments: int) -> Tensor:
    width = output_width(child)
    return x.clone() if width is None else x.new_zeros((*x.shape[:-1], width), dtype=matmul_dtype(x))


class _Sizes:
    """Chooses the stand-ins' leading sizes: `first`, `first + 1` and so on.

    If `first` is None, sizes up to 3 are kept, and larger ones that are equal get the same small size.
    """

    def __init__(self, first: int | None) -> None:
        self.first = first
        self.known: dict[int, int] = {}

    def _small(self, size: int) -> int:
        return size if 0 < size <= 3 else self.known.setdefault(size, 4 + len(self.known))

    def shrink(self, tensor: Tensor) -> tuple[int, ...]:
        leading, last = tensor.shape[:-1], tensor.shape[-1:]
        tiny = tuple(map(self._small, leading) if self.first is None else range(self.first, self.first + len(leading)))
        is_width = tensor.is_floating_point() or tensor.is_complex()
        return (*tiny, *(size if is_width else self.known.get(size, size) for size in last))


class Probe:
    """One call, captured in the caller's thread so that it can be recorded in another."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Kwargs) -> None:
        self.function, self.args, self.kwargs, self.reads = function, args, kwargs, Reads()
        self.module: Any = args[0] if args and isinstance(args[0], nn.Module) else None
        tensors = [leaf for leaf in leaves_of((args, tuple(kwargs.values()))) if isinstance(leaf, Tensor)]
        # On the caller's device, since autocast's rules and the code's own branches differ by device.
        self.device = (
            tensors[0].device if tensors and tensors[0].is_cuda and type(tensors[0]) is Tensor else torch.device("cpu")
        )
        self.grad_enabled = torch.is_grad_enabled()
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.generator = torch.Generator().manual_seed(0)

    def record(
        self, *, same_rows: bool = True, partial: bool = False, child_result: ChildResult = linear_result,
        function: Callable[..., object] | None = None, args: Sequence[object] | None = None,
    ) -> Recording:  # fmt: skip
        """Record the call, or `function(*args)` under the same conditions.

        With `same_rows`, leading dimensions become 2, 3, ...; otherwise small sizes and equalities are kept.
        With `partial`, unknown objects become None and an early stop is no error.
        """
        function, args = function or self.function, self.args if args is None else args
        reads = Reads() if partial else self.reads
        reads.add_code(function, self.module)
        recording = self._run(function, args, reads, _Sizes(2 if same_rows else None), partial, child_result)
        if same_rows and recording.reads_sizes:  # `math.log` and the like turn a size into a plain number unseen
            again = self._run(function, args, reads, _Sizes(5), partial, child_result)
            if recording.steps() != again.steps():
                raise Mismatch("what it does depends on the batch's shape")
        return recording

    def _run(
        self, function: Callable[..., object], args: Sequence[object], reads: Reads, sizes: _Sizes, partial: bool,
        child_result: ChildResult,
    ) -> Recording:  # fmt: skip
        autocast = torch.autocast(self.device.type, self.autocast) if self.autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(self.grad_enabled), autocast:
            recorder = Recorder()
            doubles = Doubles(recorder, reads, self.device, child_result)

            def double(value: object, position: int | None = None) -> object:
                if isinstance(value, Tensor) and (partial or position is not None):
                    tiny = torch.zeros(sizes.shrink(value), dtype=value.dtype, device=self.device)
                    return recorder.add("input", position, tiny)
                if isinstance(value, PLAIN) or partial:
                    return value if isinstance(value, PLAIN) else None
                raise Mismatch(f"it is given a {type(value).__name__}")

            given = [
                doubles.of_module(value, "m", ()) if position == 0 and isinstance(value, nn.Module)
                else double(value, position) if isinstance(value, Tensor) else map_leaves(value, double)
                for position, value in enumerate(args)
            ]  # fmt: skip
            kwargs = self.kwargs if args is self.args else {}
            named = {name: map_leaves(value, double) for name, value in kwargs.items()}
            output = None
            try:
                probing.recorder = recorder
                with recorder, reads.watching():
                    result = function(*given, **named)
                output = recorder.as_nodes(result)
            except torch.OutOfMemoryError:
                raise
            except (Abort, Exception) as error:
                problem = str(error) if isinstance(error, (Abort, Mismatch)) else failure_of(error)
                if not partial:
                    raise Mismatch(problem) from None
                reporting.debug(f"{type(self.module).__name__} is recorded up to where {problem}")
            finally:
                probing.recorder = None
                reads.require_unchanged()
        if doubles.were_written() and not partial:
            raise Mismatch("it has an effect besides its result")
        inputs = {node.target: node for node in recorder.nodes if node.op == "input" and node.target is not None}
        facts = recorder.reads_dtypes, recorder.reads_sizes, recorder.changes_autocast
        return Recording(recorder.nodes, inputs, output, *facts)
