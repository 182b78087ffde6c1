"""A recorded computation, and ways to run it again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from liger_autopatch.core.trees import leaves_of, map_leaves

Args = tuple[Any, ...]  # the positional arguments of a call in the model's code
Kwargs = dict[str, Any]
Path = tuple[str, ...]  # the names that lead from a module to a descendant, a parameter or a buffer

# These are smooth, so two formulas made of these that agree at random points in fp64 are the same formula.
SMOOTH = frozenset("add sub mul div neg pow square sqrt rsqrt reciprocal exp tanh sigmoid erf silu gelu cast".split())
REDUCING = frozenset("mean sum var rms_norm layer_norm".split())
SELECTING = frozenset("getitem item chunk split unbind narrow view reshape flatten unflatten contiguous clone".split())
ARRANGING = frozenset("cat stack transpose unsqueeze squeeze expand repeat repeat_interleave".split())
COMPLEX = frozenset({"view_as_complex", "view_as_real"})
KINKED = frozenset({"relu", "clamp", "clamp_max", "clamp_min"})
KNOWN = {"dropout", *SMOOTH, *REDUCING, *SELECTING, *ARRANGING, *COMPLEX, *KINKED}  # A pattern may add its own.
VIEWS = SELECTING | ARRANGING | {"cast", "permute"}  # These may return their input's memory.
TOLERANCE = 1e-9  # This is far below fp32's resolution, but admits constants written to ten digits.


class Mismatch(Exception):
    """The code is not the pattern. The message completes "it runs stock code because ..."."""


@dataclass(eq=False)
class Node:
    """A tensor, or a tuple of them. `op` is a torch operation's name, "input", "parameter" or "call" (of a child).

    It may also be "hooks": those that ZeRO-3 has put on a child, which pass the tensor on.
    """

    op: str
    target: Any  # the torch function; an input's position; or the path to a parameter or child
    value: Any  # meta tensors with the recorded shapes and dtypes
    args: Args = ()
    kwargs: Kwargs = field(default_factory=dict)
    sized: bool = False  # Its arguments hold the stand-ins' batch sizes, so it cannot run on other data.
    owner: Path = ()  # the submodule that ran it, in the recording of a layer

    def leaves(self) -> list[Any]:
        return leaves_of((self.args, self.kwargs))

    @property
    def inputs(self) -> list[Node]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Node)]

    @property
    def is_in_place(self) -> bool:
        return self.op.endswith("_") or self.op == "setitem" or bool(self.kwargs.get("inplace"))

    @functools.cached_property
    def is_method_call(self) -> bool:
        """Whether its arguments are one node and then constants, which `evaluate` has a fast path for."""
        return bool(self.args) and not self.kwargs and self.inputs == [self.args[0]]

    def argument(self, position: int, name: str, default: object = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def ancestors(node: Node, stop: tuple[Node, ...] = ()) -> list[Node]:
    """`node` and what it is computed from, nearest first, not looking past or including `stop`."""
    found = [] if node in stop else [node]
    for member in found:
        found.extend(source for source in dict.fromkeys(member.inputs) if source not in found and source not in stop)
    return found


def constants(nodes: list[Node]) -> list[float]:
    numbers = (leaf for node in nodes for leaf in node.leaves() if type(leaf) in (int, float))
    return list(dict.fromkeys(map(float, numbers)))


def without_casts(node: Node) -> Node:
    """What `node` is an exact, widened or unchanged, copy of."""
    while node.op in ("cast", "contiguous") and node.value.dtype in (node.args[0].value.dtype, torch.float32):
        node = node.args[0]
    return node


def require_only(nodes: list[Node], allowed: frozenset[str], dtypes: set[torch.dtype]) -> None:
    for node in nodes:
        if node.op not in allowed and node.op not in ("input", "parameter"):
            raise Mismatch(f"it also {'calls ' + '.'.join(node.target) if node.op == 'call' else 'runs ' + node.op}")
        if "rounding_mode" in node.kwargs:
            raise Mismatch("it rounds a quotient")
        if isinstance(node.value, Tensor) and node.value.dtype not in (*dtypes, torch.float32, torch.complex64):
            raise Mismatch(f"it computes in {node.value.dtype}")


def evaluate(node: Node, known: dict[Node, Any], compute: Callable[[Node, Args, Kwargs], object] | None = None) -> Any:
    """The value of `node`, given those in `known`, which also collects what is computed on the way."""
    if node not in known:
        if compute is None and node.is_method_call:
            known[node] = result = node.target(evaluate(node.args[0], known), *node.args[1:])
            return result

        def resolve(leaf: object) -> object:
            return evaluate(leaf, known, compute) if type(leaf) is Node else leaf

        args, kwargs = map_leaves((node.args, node.kwargs), resolve)
        known[node] = node.target(*args, **kwargs) if compute is None else compute(node, args, kwargs)
    return known[node]


def exactly(node: Node, args: Args, kwargs: Kwargs) -> object:
    """Makes `evaluate` skip all casts, and so compute the formula without rounding."""
    if node.op == "cast":
        return args[0]
    return node.target(*args, **{name: value for name, value in kwargs.items() if name != "dtype"})


def as_recorded(node: Node, args: Args, kwargs: Kwargs) -> object:
    """Makes `evaluate` round each result to its recorded dtype, on the CPU."""
    result = args[0] if node.op == "cast" else node.target(*args, **kwargs)
    return result.to(node.value.dtype) if isinstance(result, Tensor) else result


def random_like(like: Tensor, generator: torch.Generator) -> Tensor:
    dtype = torch.complex128 if like.is_complex() else torch.float64
    return torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu")


def agree(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return bool(((a - b).abs() <= TOLERANCE * (b.abs() + b.abs().median())).all())
