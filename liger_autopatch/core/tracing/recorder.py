"""Turns the torch operations of sandboxed code into nodes.

A layer gets two lists. Its nodes hold every operation, including those inside its children. Its steps hold only what
its own `forward` does, with each call of a child as one step, and can run in the place of that `forward`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from liger_autopatch.core import _torch
from liger_autopatch.core.trees import leaves_of
from .graph import Args, Kwargs, Node, Path
from .guards import Guards
from .isolation import CallerModes
from .library import PLAIN
from .limits import SIZE_FACTS, PatternLimits, is_idle_dropout
from .operations import compute, operation_name, require_pure
from .proxies import source_of
from .recording import Abort, CacheWrite, FunctionCall
from .shapes import result_shape
from .sizes import Dim, Size, Symbols, unless_index
from .traces import Trace, described, map_scalars, mark, node_of, trace_of

_FACTS = frozenset(
    "dtype device ndim dim ndimension layout is_cuda is_cpu is_meta is_nested is_sparse is_floating_point is_complex "
    "element_size itemsize promote_types result_type get_device _set_grad_enabled".split()
)
_MAY_ALIAS = frozenset("contiguous reshape flatten".split())  # Whether these copy depends on the real strides.
_CONSTANTS = (*PLAIN, torch.memory_format, torch.layout)


class Recorder(TorchFunctionMode):
    def __init__(self, guards: Guards, widths: set[int], device: torch.device, limits: PatternLimits | None) -> None:
        """`widths` are the constants that may appear in shapes. `limits` is None when a whole layer is recorded."""
        super().__init__()
        self.device, self.limits = device, limits
        self.symbols = Symbols(guards, widths, self.add_size_step, allows_branches=limits is None)
        self.nodes: list[Node] = []
        self.steps: list[Node] = []
        self.calls: list[FunctionCall] = []
        self.has_index = False  # See `Sandbox._admit_index`.
        self.store: CacheWrite | None = None
        self.measured: set[Node] = set()  # The code has read a size of these.
        self.has_steps = limits is None  # It turns False if `forward` does something that steps cannot express.
        self.modes: CallerModes | None = None  # None until the recording starts
        self.owner: Path = ()  # the submodule that is running
        self.passed: dict[int, tuple[object, Node]] = {}  # arguments other than tensors, with their steps

    def __enter__(self) -> Recorder:
        self.modes = CallerModes.current()
        return super().__enter__()

    def add_node(self, op: str, target: object, value: object, args: Args, kwargs: Kwargs) -> Node:
        sizes: list[Size] = []

        def convert(leaf: object) -> object:
            leaf = unless_index(leaf)
            if type(leaf) is Size:
                sizes.append(leaf)
                return leaf.dim.size
            # Any other object becomes `...`, since a plan must not keep a module alive.
            return node_of(leaf) or (leaf if issubclass(type(leaf), _CONSTANTS) else ...)

        args, kwargs = map_scalars((args, kwargs), convert)
        self.nodes.append(Node(op, target, described(value), args, kwargs, bool(sizes), self.owner))
        return self.nodes[-1]

    def add_step(self, op: str, target: object, value: object, args: Args, kwargs: Kwargs) -> Node | None:
        if not self.has_steps or (self.owner and op != "parameter"):
            return None
        if self.modes is not None:  # Steps all run in one mode.
            self.has_steps &= CallerModes.current() == self.modes
        named = {name: self.as_steps(item) for name, item in kwargs.items()}
        self.steps.append(Node(op, target, described(value), tuple(map(self.as_steps, args)), named))
        return self.steps[-1]

    def add_size_step(self, function: Callable[..., object], operands: Args) -> Node | None:
        return self.add_step("size", function, None, operands, {})

    def as_steps(self, value: Any) -> object:
        def convert(leaf: object) -> object:
            if issubclass(type(leaf), _CONSTANTS):
                return leaf
            step = leaf.step if type(leaf) is Size else None
            if issubclass(type(leaf), Tensor):
                step = trace_of(leaf).step  # type: ignore[arg-type]
            self.has_steps &= step is not None
            return step

        if id(value) in self.passed:
            return self.passed[id(value)][1]
        if not self.holds_given_container(value):
            return map_scalars(value, convert)
        if type(value) is dict:
            return {key: self.as_steps(item) for key, item in value.items()}
        return type(value)(map(self.as_steps, value))

    def holds_given_container(self, value: Any) -> bool:
        """Whether it is or holds a list or dict from the layer's arguments, for which a copy would not do."""
        kind = type(value)
        if kind in (list, dict) and id(value) in self.passed:
            return True
        items = value.values() if kind is dict else value if kind in (list, tuple) else ()
        return any(map(self.holds_given_container, items))

    def add(self, op: str, target: object, result: object, args: Args, kwargs: Kwargs) -> object:
        """Record a result, and return it with a tensor object of its own for each node."""
        args, kwargs = map_scalars((args, kwargs), unless_index) if self.has_index else (args, kwargs)
        tensors = [leaf for leaf in leaves_of((args, kwargs)) if node_of(leaf)]
        traces = [trace_of(tensor) for tensor in tensors]

        def attach(value: object, node: Node, step: Node | None) -> object:
            if isinstance(value, (tuple, list)):
                return self._take_apart(value, node, step, attach)
            if not isinstance(value, Tensor):
                return value
            shape = result_shape(op, value.shape, [trace.shape for trace in traces], args, kwargs, self.symbols)
            shared = (t.alias_of for x, t in zip(tensors, traces, strict=True) if t.alias_of and _shares(op, x, value))
            fresh = value.detach()
            mark(fresh, Trace(node, step, shape, next(shared, None)))
            return fresh

        node = self.add_node(op, target, result, args, kwargs)
        if self.limits:
            self.limits.check(node)
        return attach(result, node, self.add_step(op, target, result, args, kwargs))

    def _take_apart(
        self, values: tuple | list, node: Node, step: Node | None, attach: Callable[[object, Node, Node | None], object]
    ) -> object:
        items = []
        for index, item in enumerate(values):
            if item is not None:
                self.nodes.append(Node("item", operator.getitem, described(item), (node, index), owner=self.owner))
                item = attach(item, self.nodes[-1], self.item_step(step, index, item))
            items.append(item)
        return type(values)(items)

    def item_step(self, step: Node | None, key: object, value: object) -> Node | None:
        if step is None:
            return None
        self.steps.append(Node("item", operator.getitem, described(value), (step, key)))
        return self.steps[-1]

    def add_call(self, path: Path, result: object, args: Args, kwargs: Kwargs) -> object:
        """Record a child's whole call as one step. Its operations are among the nodes already."""

        def attach(value: object, step: Node | None) -> object:
            if issubclass(type(value), Tensor):
                trace, fresh = trace_of(value), value.detach()  # type: ignore[arg-type, attr-defined]
                mark(fresh, Trace(trace.node, step, trace.shape, trace.alias_of))
                return fresh
            if type(value) in (tuple, list):
                items = enumerate(value)  # type: ignore[var-annotated, arg-type]
                parts = [x if x is None else attach(x, self.item_step(step, index, x)) for index, x in items]
                return tuple(parts) if type(value) is tuple else parts
            self.has_steps &= issubclass(type(value), _CONSTANTS)
            return value

        with _torch.disable_torch_function():
            return attach(result, self.add_step("call", path, result, args, kwargs))

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name = kwargs or {}, operation_name(func)
        if self.limits and (name in _FACTS or name in SIZE_FACTS):
            self.limits.note_fact(name, args)
        if name in _FACTS:
            return func(*args, **kwargs)
        if name in SIZE_FACTS:
            return self._read_size(name, *args, **kwargs)
        if name == "requires_grad":
            if (source := source_of(args[0])) is None:
                raise Abort("it asks whether an intermediate result needs a gradient")
            return source.handler.read(source, name)
        if self.limits:
            self.limits.require_known(name, kwargs)
            if is_idle_dropout(name, args, kwargs):
                return args[0] if args else kwargs["input"]
            func, args = self.limits.simplify(name, func, args)
        return self._run(name, func, args, kwargs)

    def _run(self, name: str, func: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        plain_args, plain_kwargs = map_scalars((args, kwargs), _concrete)
        require_pure(name, plain_args, plain_kwargs)
        is_in_place = name.endswith("_") or name == "setitem" or kwargs.get("inplace")
        for written in leaves_of((args[:1] if is_in_place else (), kwargs.get("out"))):
            if isinstance(written, Tensor) and (label := trace_of(written).alias_of):
                raise Abort(f"it edits {label} in place")
        try:
            result = compute(name, func, plain_args, plain_kwargs, limits_memory=self.limits is None)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The model's own `except` must not take this for a real failure.
            raise Abort(f"its {name} does not run on a batch of another shape") from error
        if name != "setitem" and not all(isinstance(leaf, Tensor) for leaf in leaves_of(result)):
            raise Abort(f"it reads a tensor's {name}, which cannot be guarded")
        if name in ("cast", "cpu") and args[0].device != result.device == torch.device("cpu"):  # type: ignore[attr-defined]
            raise Abort("it reads a tensor's value on the CPU (a copy from the GPU)")
        self._require_fixed_structure(name, args, kwargs)
        return self.add(name, func, result, args, kwargs)

    def _require_fixed_structure(self, name: str, args: Args, kwargs: Kwargs) -> None:
        """The rank of a result, and the number of results, must be the same for every batch."""
        if name not in ("squeeze", "squeeze_", "unbind", "split", "chunk", "tensor_split"):
            return
        shape = trace_of(args[0]).shape
        position, rank = 1 + (name in ("split", "chunk", "tensor_split")), len(shape)
        default = [*range(rank)] if "squeeze" in name else 0
        dims = kwargs.get("dim", args[position] if len(args) > position else default)
        for dim in (dim % rank for dim in leaves_of(dims) if rank and not shape[dim].is_constant):
            cuts = list(leaves_of(args[1:2]))
            if name == "tensor_split" and all(type(x) is Size and x == self._size(args[0], dim) for x in cuts):
                continue
            if "squeeze" not in name or self.symbols.decide(shape[dim], "==", Dim.constant(1)):
                raise Abort(f"the result of its {name} depends on the batch's shape")

    def _size(self, tensor: Tensor, dim: int) -> int | Size:
        found = trace_of(tensor).shape[dim]
        self.measured.add(trace_of(tensor).node)
        if found.is_constant:
            return found.size
        return Size(self.symbols, found, self.add_size_step(Tensor.size, (tensor, dim)))

    def _read_size(self, name: str, tensor: Tensor, dim: int | None = None) -> object:
        if dim is not None or name == "len":
            return self._size(tensor, range(tensor.ndim)[dim or 0])
        sizes: list = [self._size(tensor, dim) for dim in range(tensor.ndim)]
        if name in ("shape", "size"):
            return torch.Size(sizes)
        count = 1
        for size in sizes:
            count = size * count
        return count


def _concrete(leaf: object) -> object:
    return leaf.dim.size if type(leaf) is Size else leaf


def _shares(op: str, source: Tensor, result: Tensor) -> bool:
    if source.is_meta:  # Every meta tensor has the address 0.
        return op in _MAY_ALIAS or source.untyped_storage() is result.untyped_storage()
    return op in _MAY_ALIAS or source.untyped_storage().data_ptr() == result.untyped_storage().data_ptr()
