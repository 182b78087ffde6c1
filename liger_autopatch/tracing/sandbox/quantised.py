"""bitsandbytes' 4-bit linear layer, recorded as one node. Once its first call has set it up, it has no side effect."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ... import _torch
from ..sizes import Abort
from ..trusted import home
from .proxies import source_of

if TYPE_CHECKING:
    from .watcher import Sandbox

OP = "quantised_linear"


def is_forward(function: types.FunctionType) -> bool:
    return function.__qualname__ == "Linear4bit.forward" and str(home(function)) == "bitsandbytes.nn.modules"


def tensors_of(module: Any) -> list[Tensor]:
    """All that it reads, but for its bias. None of them is trained."""
    weight = module._parameters["weight"]
    state = weight.quant_state
    inner = (state.offset, state.state2.absmax, state.state2.code) if state.nested else ()
    return [weight, state.absmax, state.code, *inner]


def _settings(module: Any) -> tuple | None:
    """None if its next call will change it."""
    weight, bias = module._parameters["weight"], module._parameters["bias"]
    state, dtype = getattr(weight, "quant_state", None), module.compute_dtype
    if state is None or dtype is None or not module.compute_type_is_set or (bias is not None and bias.dtype != dtype):
        return None
    with _torch.disable_torch_function():
        if weight.requires_grad or (weight.is_cpu and not module.training):  # in evaluation a CPU repacks the weight
            return None
        inner = state.nested and state.state2.blocksize
        return type(weight), weight.device, dtype, state.dtype, state.shape, state.blocksize, state.quant_type, inner


def record(sandbox: Sandbox, function: types.FunctionType, module: object, x: Tensor) -> object:
    checks, recorder, source = sandbox.checks, sandbox.recorder, source_of(module)
    if source is None or not source.path:
        raise Abort("it calls a quantised layer that is not one of its own")
    settings = _settings(source.value)
    checks.require_same(f"{checks.constant(function)}.__code__", function.__code__)
    checks.require(f"{checks.constant(_settings)}({source.variable}) == {checks.constant(settings)}")
    if settings is None:
        raise Abort(f"{source.label} is quantised, and will change itself when it is called")
    bias, width = sandbox.read(source, "bias"), sandbox.read(source, "out_features")
    with _torch.disable_torch_function():
        return recorder.add(OP, source.path, x.new_zeros((*x.shape[:-1], width)), (x, bias), {})  # type: ignore[arg-type]
