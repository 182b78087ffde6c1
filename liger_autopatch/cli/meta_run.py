"""Runs a model on meta tensors, so that the patterns see its real calls without weights or a GPU."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TOKENS = 8
_VALUE_READERS: dict[str, Callable[[Tensor], Any]] = {
    "__bool__": lambda tensor: False,
    "__float__": lambda tensor: 0.0,
    "__index__": lambda tensor: 0,
    "__int__": lambda tensor: 0,
    "item": lambda tensor: 0,
    "tolist": lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype).tolist(),
    "nonzero": lambda tensor: tensor.new_empty((1, tensor.dim()), dtype=torch.long),
    "cpu": lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype),
}


class _PlaceholderValues(TorchFunctionMode):
    """Meta tensors have no values. Code that asks for one gets zero, which takes most models to their end."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        read = _VALUE_READERS.get(getattr(func, "__name__", ""))
        if read and len(args) == 1 and not kwargs and args[0].is_meta:
            return read(args[0])
        return func(*args, **(kwargs or {}))


def run_on_meta(model: nn.Module) -> Exception | None:
    """Run a forward pass with labels. Returns the error that cut it short, if one did."""
    try:
        with _PlaceholderValues():
            model(**_inputs(model))
    except Exception as error:
        return error
    return None


def _inputs(model: Any) -> dict[str, Any]:
    tokens = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
    accepted = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {"input_ids": tokens, "decoder_input_ids": tokens, "labels": tokens, "use_cache": False}
    if "input_ids" not in accepted and "encoder_outputs" in accepted:
        hidden = torch.empty(1, _TOKENS, model.config.hidden_size, dtype=model.dtype, device="meta")
        inputs["encoder_outputs"] = (hidden,)
    return {name: value for name, value in inputs.items() if name in accepted}
