"""A body's twin: the same modules and settings on the CPU, with no hooks, and with stand-ins for its weights.

Whether documents mix is a property of the code. Random weights show it where trained or zero ones could hide it, and
need no GPU and no other rank. A stand-in takes next to no memory, and a product with one is of low rank.
"""

from __future__ import annotations

import copy
import math
import types
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from ..compat import experts, unsharded
from ..dispatch.children import symbol_of
from ..tracing.graph import flatten
from .mixers import is_mixer

RANK = 32
_OFFSETS = 4096  # stand-ins start at different places in shared random numbers, so that few are alike
_LARGEST_COPY = 2**20  # elements; a larger table of floats gets a stand-in too


def _mix_experts(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """transformers' experts treat each token by itself, and would take a loop of small products."""
    return hidden.roll(1, -1) * weights.sum(-1, keepdim=True)


class Twin:
    def __init__(self, body: nn.Module) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self._numbers: dict[float, Tensor] = {}  # by their scale
        self._storages: dict[int, Tensor] = {}  # of the matrices' stand-ins, by address
        self._made = 0
        self._copies: dict[int, object] = {}
        self._shapes = unsharded.flattened_shapes(body)
        self.body = self._module(body)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def _random(self, count: int, scale: float, offset: int) -> Tensor:
        known = self._numbers.get(scale, _NO_NUMBERS)
        if (missing := count + _OFFSETS - len(known)) > 0:
            self._numbers[scale] = torch.cat([known, scale * self.normal(missing)])
        return self._numbers[scale][offset % _OFFSETS :][:count]

    def _stand_in(self, name: str, shape: Sequence[int]) -> Tensor:
        self._made += 37
        if sum(size > 1 for size in shape) < 2:  # a scale, a bias or a gate
            return self._random(math.prod(shape), 0.1, self._made).view(tuple(shape)) + ("bias" not in name)
        numbers = self._random(sum(shape), shape[-1] ** -0.5, self._made)
        self._storages[numbers.untyped_storage().data_ptr()] = numbers
        return numbers.as_strided(shape, [1] * len(shape))

    def is_stand_in(self, x: object) -> bool:
        return type(x) is Tensor and x.untyped_storage().data_ptr() in self._storages

    def product(self, x: Tensor, weight: Tensor, width: int) -> Tensor:
        """In the place of the product of `x` and a stand-in, with `width` columns."""
        depth, offset = x.shape[-1], int(weight.storage_offset())
        down = self._random(depth * RANK, 1.0, offset).view(depth, RANK)
        up = self._random(RANK * width, 1.0, 7 * offset + 1).view(RANK, width)
        return (x.float() @ down).mul_((depth * RANK) ** -0.5) @ up

    def _tensor(self, name: str, x: Tensor) -> Tensor:
        is_weight = isinstance(x, nn.Parameter) or x.requires_grad or x.is_meta or x.numel() > _LARGEST_COPY
        if x.is_floating_point() and is_weight:
            return self._stand_in(name, unsharded.whole_shape(x))
        return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)

    def _value(self, name: str, value: object) -> object:
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, Tensor):
            return self._tensor(name, value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self._module(value.__self__))
        if type(value) is dict:
            return {key: self._value(str(key), item) for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(self._value(name, item) for item in value)  # type: ignore[attr-defined, call-arg]
        if name == "config":
            return self._copies.setdefault(id(value), copy.copy(value))
        return value

    def _module(self, module: nn.Module) -> nn.Module:
        module = unsharded.unwrapped(module)
        known = self._copies.get(id(module))
        if isinstance(known, nn.Module):
            return known
        if isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes"):
            return self._module(self._copies.setdefault(-id(module), _unquantised(module)))  # type: ignore[arg-type]
        twin = self._copies[id(module)] = object.__new__(type(module))
        state, shapes = vars(twin), self._shapes.get(id(module), {})
        state.update(vars(_BLANK), **{name: type(vars(_BLANK)[name])() for name in _TABLES})
        for name, value in vars(module).items():
            if name in ("_parameters", "_buffers", "_modules"):
                state[name] = {key: self._value(key, item) for key, item in dict.items(value) if key not in shapes}
            elif name not in _TABLES and name not in shapes and name not in _LEFT_OUT:
                state[name] = self._value(name, value)
        state["_parameters"].update({name: self._stand_in(name, shape) for name, shape in shapes.items()})
        if state.get("gradient_checkpointing"):
            state["gradient_checkpointing"] = False
        if type(state.get("chunk_size")) is int and is_mixer(twin):  # a scan's memory grows with its square
            state["chunk_size"] = min(state["chunk_size"], 8)
        if (symbol := symbol_of(module)) is not None and experts.has_implementations(symbol.stock):
            state["forward"] = _mix_experts
        return twin

    def attributes(self) -> dict[int, Tensor]:
        """The tensors that its modules hold as plain attributes, by their ids."""
        values = [x for module in self.body.modules() for name, x in vars(module).items() if name not in _TABLES]
        leaves = flatten([list(x.values()) if type(x) is dict else x for x in values])
        return {id(x): x for x in leaves if isinstance(x, Tensor)}

    def buffers(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self.body.buffers() if not self.is_stand_in(buffer)]


def _unquantised(layer: nn.Linear) -> nn.Linear:
    return nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, device="meta")


_NO_NUMBERS = torch.empty(0, dtype=torch.float32, device="cpu")
_BLANK = nn.Module()
_TABLES = frozenset(name for name, value in vars(_BLANK).items() if isinstance(value, dict))  # of hooks, mostly
_LEFT_OUT = ("forward", "_old_forward", _torch.COMPILED_CALL)
