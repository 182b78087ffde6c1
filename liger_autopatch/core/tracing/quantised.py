"""What is known of bitsandbytes' 4-bit linear layer. Once its first call has set it up, it has no side effect."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.quantised import four_bit
from liger_autopatch.core.quantised.four_bit import Packed
from .library import home

OP = "quantised_linear"  # the name of its node in a recording
_MODULE = "bitsandbytes.nn.modules"


def layer_class() -> type[nn.Module] | None:
    """The layer's class, or None until the program has imported it."""
    return getattr(sys.modules.get(_MODULE), "Linear4bit", None)


def is_forward(function: types.FunctionType) -> bool:
    return getattr(function, "__qualname__", None) == "Linear4bit.forward" and str(home(function)) == _MODULE


def tensors_of(module: Any) -> list[Tensor]:
    """The tensors that the layer reads, apart from its bias. None of them is trained."""
    weight = module._parameters["weight"]
    state = weight.quant_state
    inner = (state.offset, state.state2.absmax, state.state2.code) if state.nested else ()
    return [weight, state.absmax, state.code, *inner]


def settings(module: Any) -> tuple | None:
    """What a guard compares. It is None if the next call will change the layer, or if FSDP 1 has flattened it."""
    if "weight" not in module._parameters or "bias" not in module._parameters:
        return None
    weight, bias = module._parameters["weight"], module._parameters["bias"]
    state, dtype = getattr(weight, "quant_state", None), module.compute_dtype
    if state is None or dtype is None or not module.compute_type_is_set or (bias is not None and bias.dtype != dtype):
        return None
    with _torch.disable_torch_function():
        if weight.requires_grad or (weight.is_cpu and not module.training):  # In eval mode, the CPU repacks it.
            return None
        inner = state.nested and state.state2.blocksize
        return type(weight), weight.device, dtype, state.dtype, state.shape, state.blocksize, state.quant_type, inner


def packed_weight(module: Any, dtype: torch.dtype, device: torch.device) -> Packed | None:
    """The weight of a 4-bit layer whose matmul runs in `dtype`, or None for any other module."""
    if not is_forward(type(module).forward) or settings(module) is None or module.compute_dtype != dtype:
        return None
    weight = module._parameters["weight"]
    state = weight.quant_state
    # It is unpacked through the dtype that it was quantised from, which must not round more than the matmul does.
    is_fine = torch.finfo(state.dtype).eps <= torch.finfo(dtype).eps
    is_usual = state.shape == (module.out_features, module.in_features)
    with _torch.disable_torch_function():
        if not (is_fine and is_usual) or weight.device != device or getattr(state, "packing_format_for_cpu", False):
            return None
        return Packed(state.shape, functools.partial(four_bit.unpack, weight.view(-1, 1), state, dtype))


def as_plain(module: Any) -> nn.Linear | None:
    """An `nn.Linear` with the same values, if the module is such a layer."""
    if not is_forward(type(module).forward):
        return None
    if packed_weight(module, module.compute_dtype, module.weight.device) is None:
        return None
    plain = nn.Linear(module.in_features, module.out_features, False, device="meta")
    weight = four_bit.by_library(module.weight.data.view(-1, 1), module.weight.quant_state, module.compute_dtype)
    plain.weight, plain.bias = nn.Parameter(weight, requires_grad=False), module.bias
    return plain
