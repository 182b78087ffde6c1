"""transformers' attention interface: `function(module, query, key, value, mask, ...) -> (output, weights)`."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import nn

from liger_autopatch.core.tracing.bytecode import uses_of
from liger_autopatch.core.tracing.library import home
from . import flash

SDPA_MODULE = "transformers.integrations.sdpa_attention"
_COLLECTORS = ("transformers.utils.output_capturing", "transformers.utils.generic")
_backends = torch.backends.cuda
_SWITCHES = [
    (getattr(_backends, f"{name}_sdp_enabled"), getattr(_backends, f"enable_{name}_sdp"))
    for name in ("flash", "mem_efficient", "cudnn", "math")
]


def has_interface(function: types.FunctionType) -> bool:
    code = function.__code__
    takes_softmax = not {"softmax", "scaled_dot_product_attention"}.isdisjoint(code.co_names)
    return code.co_argcount >= 5 and code.co_varnames[0] == "module" and takes_softmax


def is_sdpa(function: types.FunctionType) -> bool:
    return home(function) == SDPA_MODULE


def keywords_read(function: types.FunctionType) -> tuple[str, ...] | None:
    """The names that the function could read from its `**kwargs`, or None if it could read any."""
    code = function.__code__
    if code.co_kwonlyargcount or code.co_flags & inspect.CO_VARARGS:
        return None
    if not code.co_flags & inspect.CO_VARKEYWORDS:
        return ()
    if flash.is_flash(function):
        return flash.keywords_read()
    if is_sdpa(function):
        return tuple(value for value in code.co_consts if isinstance(value, str) and value.isidentifier())
    name = code.co_varnames[code.co_argcount]
    operands = [step.argval if type(step.argval) is tuple else (step.argval,) for step in dis.get_instructions(code)]
    is_read = any(name in names for names in operands) or not {"locals", "vars"}.isdisjoint(uses_of(code).names)
    return None if is_read else ()


def asks_for_weights(model: nn.Module, arguments: Mapping[str, object]) -> bool:
    for name, value in arguments.items():
        if name.endswith("attentions") and name.startswith("output_") and value:
            return True
    config = model.__dict__.get("config")
    return arguments.get("output_attentions") is None and bool(getattr(config, "output_attentions", False))


def only_collects_outputs(hook: object) -> bool:
    """Whether transformers added the hook to collect hidden states or attentions. It is idle unless they are wanted."""
    return home(hook) in _COLLECTORS


def sdpa_backends() -> tuple[bool, ...]:
    return tuple([is_enabled() for is_enabled, _ in _SWITCHES])


def enable_sdpa_backends(choices: tuple[bool, ...]) -> None:
    for (_, enable), choice in zip(_SWITCHES, choices, strict=True):
        enable(choice)


def why_sdpa_is_chosen() -> str | None:
    """The sign, if any, that the user wants a particular SDPA implementation."""
    if not str(home(F.scaled_dot_product_attention)).startswith("torch."):
        return "torch.nn.functional.scaled_dot_product_attention has been replaced"
    # Scripts switch off cuDNN alone to avoid its planning time, so that does not count as choosing a backend.
    if not (_backends.flash_sdp_enabled() and _backends.mem_efficient_sdp_enabled() and _backends.math_sdp_enabled()):
        return "a backend of SDPA was chosen"
    return None
