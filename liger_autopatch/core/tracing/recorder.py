"""Turns the torch functions that a probe calls into nodes, and stops at the first one that no pattern has."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from liger_autopatch.core.trees import leaves_of, map_leaves
from .graph import KNOWN, Args, Kwargs, Node
from .sizes import Abort, BatchSize

_SPELLINGS = {
    **dict.fromkeys(("to", "float", "half", "bfloat16", "double", "type", "type_as"), "cast"),
    **dict.fromkeys(("truediv", "rtruediv", "rdiv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("rmul", "multiply"), "mul"),
    **dict.fromkeys(("rsub", "subtract"), "sub"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("view_as", "reshape_as"), "reshape"),
    **{"radd": "add", "negative": "neg", "clip": "clamp", "split_with_sizes": "split"},
}
_FIXED_FACTS = frozenset("dtype device ndim dim is_cuda is_floating_point is_complex promote_types".split())
_TAKE_SIZES = frozenset({"view", "reshape", "expand", "unflatten", "repeat", "getitem"})


def operation_name(function: Any) -> str:
    name = getattr(function, "__name__", str(function))
    name = function.__self__.__name__ if name == "__get__" else name
    name = name[2:-2] if name.startswith("__") else name
    return _SPELLINGS.get(name, name)


class Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.reads_dtypes = False  # of anything but a parameter
        self.reads_sizes = self.changes_autocast = False
        self._autocast = self._autocast_now()
        self._by_tensor: dict[int, Node] = {}
        self._grad_enabled = torch.is_grad_enabled()

    @staticmethod
    def _autocast_now() -> list[object]:
        return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")]

    def add(
        self, op: str, target: object, value: Any, args: Sequence[object] = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Record that `value` was computed from the arguments, and return it."""
        if op not in ("parameter", "input"):
            if torch.is_grad_enabled() != self._grad_enabled:
                raise Abort("it has a backward pass of its own, or none")
            self.changes_autocast |= self._autocast_now() != self._autocast
        kwargs = {name: self.as_nodes(item) for name, item in (kwargs or {}).items()}
        node = Node(op, target, value, self.as_nodes(tuple(args)), kwargs)
        bounds = [(leaf.start, leaf.stop, leaf.step) if type(leaf) is slice else leaf for leaf in node.leaves()]
        node.sized = any(type(leaf) is BatchSize for leaf in leaves_of(bounds))
        if node.sized and op not in _TAKE_SIZES:
            raise Abort("what it does depends on the batch's shape")
        self.nodes.append(node)
        if isinstance(value, Tensor):
            self._by_tensor[id(value)] = node
        elif value is not None:
            for index, item in enumerate(value):
                self.nodes.append(part := Node("item", operator.getitem, item, (node, index)))
                self._by_tensor[id(item)] = part
        return value

    def as_nodes(self, value: object) -> Any:
        def lookup(leaf: object) -> object:
            if isinstance(leaf, Tensor) and id(leaf) not in self._by_tensor:
                raise Abort("it uses a tensor that is neither an argument nor its own")
            return self._by_tensor[id(leaf)] if isinstance(leaf, Tensor) else leaf

        return map_leaves(value, lookup)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name = kwargs or {}, operation_name(func)
        if name in _FIXED_FACTS or name in ("shape", "size", "numel"):
            return self._fact(name, func(*args, **kwargs), *args, **kwargs)
        if name not in KNOWN or "out" in kwargs or (kwargs.get("inplace") and name != "dropout"):
            raise Abort(f"it also runs {name}")
        if name == "dropout":
            return self._dropout(func, args, kwargs)
        if name == "cast" and any(isinstance(leaf, Tensor) for leaf in args[1:]):  # `type_as` reads only a dtype
            self.reads_dtypes = True
            func, args = Tensor.to, (args[0], args[1].dtype)
        result = func(*args, **kwargs)
        if not isinstance(result, (Tensor, tuple, list)):
            raise Abort(f"it also runs {name}")
        return self.add(name, func, _fresh(result, args), args, kwargs)

    def _fact(self, name: str, answer: Any, tensor: object = None, dim: int | None = None) -> object:
        if not isinstance(tensor, Tensor) or self.as_nodes(tensor).op == "parameter":
            return answer
        self.reads_dtypes |= name == "dtype"
        # The last size of floating-point data is a width, which belongs to the model; that of positions is a length.
        leading = tensor.ndim - (tensor.is_floating_point() or tensor.is_complex())
        if name in _FIXED_FACTS or (dim is not None and dim % tensor.ndim == leading):
            return answer
        self.reads_sizes = True
        if isinstance(answer, torch.Size):
            return torch.Size([*map(BatchSize, answer[:leading]), *answer[leading:]])
        return BatchSize(answer)

    def _dropout(self, func: Callable[..., object], args: Args, kwargs: Kwargs) -> Tensor:
        """Recorded without drawing a random number."""
        options = {**dict(zip(("input", "p", "training"), args, strict=False)), **kwargs}
        if options.get("p", 0.5) == 0 or not options.get("training", options.get("train", True)):
            return options["input"]
        return self.add("dropout", func, options["input"].clone(), args, kwargs)


def _fresh(result: object, args: Args) -> object:
    """An operation that changes nothing returns its input, but each node needs a tensor of its own."""
    return result.view_as(result) if isinstance(result, Tensor) and args and result is args[0] else result
