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
_AUTOCAST_FROM = 8  # With fewer rows, the library has an fp32 kernel of its own, which autocast does not reach.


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
    """The weight of a 4-bit layer among matmuls in `dtype`, or None for any other module."""
    if not is_forward(type(module).forward) or settings(module) is None:
        return None
    if module.compute_dtype == dtype or not torch.is_autocast_enabled(device.type):
        return _packed(module, module.compute_dtype, device, module.compute_dtype != dtype)
    # Autocast narrows the library's fp32 matmul too. For half precision it may choose a kernel that autocast leaves be.
    found = _packed(module, dtype, device, False) if module.compute_dtype == torch.float32 else None
    return found and found._replace(least_rows=_AUTOCAST_FROM)


def _packed(module: nn.Linear, dtype: torch.dtype, device: torch.device, has_own_dtype: bool) -> Packed | None:
    weight = module._parameters["weight"]
    assert weight is not None
    state: four_bit.QuantState = weight.quant_state  # type: ignore[attr-defined]
    is_usual = state.shape == (module.out_features, module.in_features)
    with _torch.disable_torch_function():
        if not is_usual or weight.device != device or getattr(state, "packing_format_for_cpu", False):
            return None
        data = weight.view(-1, 1)
    # This rounds to the dtype that the weight was quantised from, which matters only if that is the coarser one.
    unpack = functools.partial(four_bit.unpack, data, state, dtype)
    if torch.finfo(state.dtype).eps <= torch.finfo(dtype).eps or not four_bit.has_direct_forward():
        return Packed(state.shape, unpack, None, has_own_dtype)
    directly = functools.partial(four_bit.unpack, data, four_bit.as_if_from(state, dtype), dtype)
    return Packed(state.shape, directly, unpack, True)


def as_plain(module: Any) -> nn.Linear | None:
    """An `nn.Linear` with the same values, if the module is such a layer."""
    if not is_forward(type(module).forward) or settings(module) is None:
        return None
    if (packed := _packed(module, module.compute_dtype, module.weight.device, False)) is None:
        return None
    state = module.weight.quant_state
    state = state if packed.unpack_for_gradient is None else four_bit.as_if_from(state, module.compute_dtype)
    plain = nn.Linear(module.in_features, module.out_features, False, device="meta")
    weight = four_bit.by_library(module.weight.data.view(-1, 1), state, module.compute_dtype)
    plain.weight, plain.bias = nn.Parameter(weight, requires_grad=False), module.bias
    return plain
