"""Runs a model on meta tensors, so that the patterns see its real calls without weights or a GPU."""

from __future__ import annotations

import collections
import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_autopatch.batch.unpadding.dry_run import layers_of
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.integrations.bodies import CACHE_NAMES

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

    def __init__(self) -> None:
        super().__init__()
        self.operations = collections.Counter[tuple[str, str]]()  # by the module and the name of the code that ran them

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        frame = sys._getframe(1)
        owner = frame.f_locals.get("self")
        name = type(owner).__name__ if isinstance(owner, nn.Module) else frame.f_code.co_name
        self.operations[frame.f_globals.get("__name__", ""), name] += 1
        read = _VALUE_READERS.get(getattr(func, "__name__", ""))
        if read and len(args) == 1 and not kwargs and args[0].is_meta:
            return read(args[0])
        return func(*args, **(kwargs or {}))


class MetaRun(NamedTuple):
    stopped_by: Exception | None
    loops: list[tuple[str, str]]  # the module and the name of each piece of code that loops over the tokens


def run_on_meta(model: nn.Module) -> MetaRun:
    """Runs forward passes with labels. A loop over the tokens shows as more operations on a longer batch."""
    try:
        with _PlaceholderValues():  # The first call does more work, as patterns look at the code.
            model(**_inputs(model, _TOKENS))
        with _PlaceholderValues() as short:
            model(**_inputs(model, _TOKENS))
        with _PlaceholderValues() as long:
            model(**_inputs(model, _TOKENS + 1))
    except Exception as error:
        return MetaRun(error, [])
    return MetaRun(None, [place for place in long.operations - short.operations if place in short.operations])


class MetaCall(NamedTuple):
    layer: nn.Module
    args: Args
    kwargs: Kwargs


def layer_calls(model: nn.Module, inputs: Kwargs) -> list[MetaCall]:
    """The calls of the model's layers in one forward pass, as far as that gets without real values."""
    calls: list[MetaCall] = []
    with contextlib.ExitStack() as stack:
        for layer in layers_of(model):
            note = layer.register_forward_pre_hook(lambda *call: calls.append(MetaCall(*call)), with_kwargs=True)
            stack.enter_context(note)
        with contextlib.suppress(Exception), _PlaceholderValues():  # `run_on_meta` reports what stops a pass.
            model(**inputs)
    return calls


def padded_inputs(model: nn.Module) -> Kwargs:
    """The arguments of a training step on a batch with a padding mask."""
    inputs = _inputs(model, _TOKENS, rows=2)
    return inputs | {"attention_mask": torch.ones(2, _TOKENS, dtype=torch.long, device="meta")}


def _inputs(model: Any, length: int, rows: int = 1) -> Kwargs:
    tokens = torch.zeros(rows, length, dtype=torch.long, device="meta")
    accepted = set(inspect.signature(model.forward).parameters)
    if "kwargs" in accepted and not accepted.isdisjoint(CACHE_NAMES):  # It hands the keyword on to its text model.
        accepted.add("use_cache")
    inputs: Kwargs = {"input_ids": tokens, "decoder_input_ids": tokens, "labels": tokens, "use_cache": False}
    if "input_ids" not in accepted and "encoder_outputs" in accepted:
        hidden = torch.empty(rows, length, model.config.hidden_size, dtype=model.dtype, device="meta")
        inputs["encoder_outputs"] = (hidden,)
    return {name: value for name, value in inputs.items() if name in accepted}
