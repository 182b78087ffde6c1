"""Copies a model to the CPU for a dry run, with fake weights, none of the script's hooks, and a short batch.

Whether padding reaches a result is a property of the code. Random weights show it where trained or zero ones could hide
it, and need no GPU and no other rank. A fake weight is a strided view of a few random numbers, so it takes almost no
memory, and a matmul with one is replaced by a low-rank matmul.
"""

from __future__ import annotations

import contextlib
import copy
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.children import patched_forward
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.module_copy import TENSOR_TABLES, ModuleCopier
from liger_autopatch.core.trees import map_tensors
from liger_autopatch.integrations import experts, sharding
from liger_autopatch.integrations.attention import only_collects_outputs
from liger_autopatch.integrations.patchers import package_of
from liger_autopatch.layer.plan import KeepsPlans
from .batch import IGNORED

# These describe a dry run's batch. In it, each kind of head reads some padding that no other kind reads.
REAL = torch.tensor([[1, 1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0, 0], [1, 1, 0, 0, 0, 0, 0]], device="cpu").bool()
_LABELLED = torch.tensor([[0, 1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0, 0], [0, 1, 0, 0, 1, 0, 0]], device="cpu").bool()
_NOT_PAD_ID = torch.tensor([[1, 1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 1, 0], [1, 1, 0, 0, 0, 0, 0]], device="cpu").bool()
_TARGETS = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 1, 1, 0]], device="cpu").bool()  # a decoder's tokens
RANK = 32
_SUMS = frozenset({"add", "radd", "iadd", "sub", "rsub", "isub"})
_MATMULS = frozenset({"mm", "addmm", "matmul", "__matmul__"})
_OFFSETS = 4096  # Fake weights start at different offsets in shared random numbers, so that few are alike.
_LARGEST_COPY = 2**20  # A float buffer with more elements is replaced by a fake weight too.
_NO_NUMBERS = torch.empty(0, dtype=torch.float32, device="cpu")
_TABLES = {name: type(x) for name, x in vars(nn.Module()).items() if isinstance(x, dict)}  # Most of them hold hooks.


class CpuModel(ModuleCopier):
    keeps_hooks = True  # `edit` chooses which.

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)
        self._numbers: dict[float, Tensor] = {}  # The key is their scale.
        self._storages: dict[int, Tensor] = {}  # the fake matrices' storages, by address
        self._made = 0
        self._shapes = sharding.flattened_shapes(model)
        self.copy(model)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def short_arguments(self, arguments: Kwargs, pad_id: int | None, has_decoder: bool) -> Kwargs:
        """A short call like this one. A tensor whose meaning is not known has no values."""
        shape, short = arguments["attention_mask"].shape, dict(arguments)
        for name, x in arguments.items():
            if not isinstance(x, Tensor):
                short[name] = map_tensors(x, lambda item: torch.empty_like(item, device="meta"))
                continue
            is_per_token, dtype = x.shape[:2] == shape, torch.float32 if x.is_floating_point() else x.dtype
            if not x.ndim:
                value = torch.ones(())
            elif has_decoder and x.ndim > 1 and (name == "labels" or name.startswith("decoder_")):
                value = self._for_decoder(name, x)
            elif name == "attention_mask":
                value = REAL
            elif name == "input_ids" and is_per_token:
                value = torch.where(_NOT_PAD_ID, 3 + (pad_id == 3), max(pad_id or 0, 0))
            elif name == "inputs_embeds" and is_per_token:
                value = self.normal(*REAL.shape, x.shape[2])
            elif name == "position_ids":
                value = torch.arange(REAL.shape[1]).expand(*x.shape[:-2], *REAL.shape)
            elif name in ("labels", "shift_labels") and x.shape == shape:
                value = torch.where(_LABELLED, 0, IGNORED)
            elif name.endswith("token_type_ids") and is_per_token:
                value = torch.zeros(*REAL.shape, *x.shape[2:])
            elif name == "labels" or (name.endswith(("_label", "_positions")) and x.ndim == 1):
                value = torch.zeros(*REAL.shape[: 1 + is_per_token], *x.shape[1 + is_per_token :])
            else:
                value = torch.empty(x.shape, device="meta")
            short[name] = value.to(dtype, copy=True)
        return short

    def _for_decoder(self, name: str, x: Tensor) -> Tensor:
        """The decoder's tokens are fewer than the encoder's, so that neither can be taken for the other."""
        if name == "decoder_inputs_embeds":
            return self.normal(*_TARGETS.shape, x.shape[2])
        known = {
            "labels": torch.where(_TARGETS, 3, IGNORED),
            "decoder_input_ids": torch.full(_TARGETS.shape, 3),
            "decoder_attention_mask": _TARGETS,
            "decoder_position_ids": torch.arange(_TARGETS.shape[1]).expand_as(_TARGETS),
        }
        return known[name] if name in known and x.ndim == 2 else torch.empty(x.shape, device="meta")

    def _random(self, count: int, scale: float, offset: int) -> Tensor:
        known = self._numbers.get(scale, _NO_NUMBERS)
        if (missing := count + _OFFSETS - len(known)) > 0:
            self._numbers[scale] = torch.cat([known, scale * self.normal(missing)])
        return self._numbers[scale][offset % _OFFSETS :][:count]

    def _fake_weight(self, name: str, shape: Sequence[int]) -> Tensor:
        self._made += 37
        if sum(size > 1 for size in shape) < 2:  # a scale, a bias or a gate
            return self._random(math.prod(shape), 0.1, self._made).view(tuple(shape)) + ("bias" not in name)
        numbers = self._random(sum(shape), shape[-1] ** -0.5, self._made)
        self._storages[numbers.untyped_storage().data_ptr()] = numbers
        return numbers.as_strided(shape, [1] * len(shape))

    def is_fake_weight(self, x: object) -> bool:
        return type(x) is Tensor and x.untyped_storage().data_ptr() in self._storages

    def matmul(self, x: Tensor, weight: Tensor, width: int) -> Tensor:
        """A low-rank substitute for the matmul of `x` and a fake weight, with `width` columns."""
        depth, offset = x.shape[-1], int(weight.storage_offset())
        down = self._random(depth * RANK, 1.0, offset).view(depth, RANK)
        up = self._random(RANK * width, 1.0, 7 * offset + 1).view(RANK, width)
        return (x.float() @ down).mul_((depth * RANK) ** -0.5) @ up

    def _tensor(self, name: str, x: Tensor) -> Tensor:
        is_weight = isinstance(x, nn.Parameter) or x.requires_grad or x.is_meta or x.numel() > _LARGEST_COPY
        if x.is_floating_point() and is_weight:
            return self._fake_weight(name, sharding.whole_shape(x))
        return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)

    def _value(self, name: str, value: object) -> object:
        if isinstance(value, nn.Module):
            return self.copy(value)
        if isinstance(value, Tensor):
            return self._tensor(name, value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(self._function(value.__func__), self.copy(value.__self__))
        if name.endswith("forward"):
            return self._function(value)
        if type(value) is dict:
            return {key: self._value(str(key), item) for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(self._value(name, item) for item in value)  # type: ignore[attr-defined, call-arg]
        if name == "config":
            config = self.copies.setdefault(id(value), copy.copy(value))
            getattr(config, "__dict__", {}).pop("_is_quantized", None)  # Flash attention would cast fp32 inputs.
            return config
        return value

    def _function(self, function: Any) -> Any:
        """A `forward` from accelerate or TRL refers to the original module, so it is rebound to the copy."""
        while package_of(function) in ("accelerate", "torch") and hasattr(function, "__wrapped__"):
            if isinstance(function, types.MethodType):  # Its `__wrapped__` would not be bound.
                break
            function = function.__wrapped__  # These only cast and move tensors.
        if isinstance(function, types.MethodType):
            return self._value("", function)
        if not isinstance(function, types.FunctionType) or package_of(function) != "trl" or not function.__closure__:
            return function
        held = zip(function.__code__.co_freevars, function.__closure__, strict=True)
        cells = tuple(types.CellType(self._value(name, cell.cell_contents)) for name, cell in held)
        rebound = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        rebound.__kwdefaults__ = function.__kwdefaults__
        return rebound

    def copy(self, module: nn.Module, substitute: nn.Module | None = None) -> nn.Module:
        module = sharding.unwrapped(module)
        if isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes"):
            substitute = nn.Linear(module.in_features, module.out_features, module.bias is not None, device="meta")
        return super().copy(module, substitute)

    def edit(self, module: nn.Module, state: dict) -> None:
        shapes = self._shapes.get(id(module), {})
        for name, value in vars(module).items():
            if name in TENSOR_TABLES:
                state[name] = {key: self._value(key, item) for key, item in dict.items(value) if key not in shapes}
            elif name in shapes or name == _torch.COMPILED_CALL:
                del state[name]
            else:
                state[name] = _TABLES[name]() if name in _TABLES else self._value(name, value)
        state["_parameters"].update({name: self._fake_weight(name, shape) for name, shape in shapes.items()})
        state["_forward_hooks"].update({at: x for at, x in module._forward_hooks.items() if only_collects_outputs(x)})
        if state.get("gradient_checkpointing"):
            state["gradient_checkpointing"] = False
        if type(state.get("chunk_size")) is int and any(isinstance(self.copy(x), nn.Conv1d) for x in module.children()):
            state["chunk_size"] = min(state["chunk_size"], 8)  # A scan's memory is quadratic in it.

    @staticmethod
    @contextlib.contextmanager
    def with_cheap_experts(layer: nn.Module) -> Iterator[None]:
        """Replaces experts by the identity, but only in this block, since a layer with such a module has no plan."""
        found = [
            x for x in layer.modules() if (patched := patched_forward(x)) and experts.has_implementations(patched.stock)
        ]
        for module in found:
            vars(module)["forward"] = lambda hidden, *_: hidden.clone()
        yield
        for module in found:
            del vars(module)["forward"]


class DryRunMode(KeepsPlans):
    """Makes a dry run repeatable and cheap: it draws no random numbers, and uses low-rank matmuls."""

    def __init__(self, model: CpuModel) -> None:
        super().__init__()
        self.model = model
        # Scalars that are added up are compared too, since a small one may leave no trace in the loss.
        self.terms: list[Tensor] = []

    def __torch_function__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        name, kwargs, model = getattr(func, "__name__", ""), kwargs or {}, self.model
        if name.strip("_") in _SUMS:
            # Positions look like scalars under `vmap`, by which transformers 4 builds masks, but have no storage.
            self.terms += [x.clone() for x in args if isinstance(x, Tensor) and not x.ndim and _torch.has_storage(x)]
        if func is F.dropout:
            return args[0]
        if func is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        if func is torch.rand:  # A model that may drop a layer now drops them all, which the dry run notices.
            return func(*args, **kwargs).zero_()
        if func is F.linear and len(args) > 1 and model.is_fake_weight(args[1]):
            return model.matmul(args[0], args[1], args[1].shape[0])
        if name in _MATMULS and args[1:] and model.is_fake_weight(args[-1]) and args[-1].ndim == 2:
            result = model.matmul(args[-2], args[-1], args[-1].shape[1])
            return result if kwargs.get("out") is None else kwargs["out"].copy_(result)
        return func(*args, **kwargs)
