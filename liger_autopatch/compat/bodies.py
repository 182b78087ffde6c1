"""A transformers model's body: what it is asked to return, and what other libraries have attached to it."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Hashable, Mapping

from torch import Tensor, nn

from .. import _torch
from ..kernels.runtime import Declined
from .patchers import package_of

ROUTER_LOGITS = "router_logits"
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# These hooks gather weights, move tensors or collect outputs, and do the same to a tensor of any shape.
_SHAPE_BLIND_MODULES = (
    "torch.distributed.fsdp",
    _torch.REPLICATE_MODULE,
    "deepspeed.runtime.zero",
    "transformers.utils.output_capturing",
)
_SHAPE_BLIND_NAMES = ("make_inputs_require_grad", "make_inputs_require_grads")
_NEVER_CALLED = frozenset({nn.ModuleDict, nn.ModuleList, nn.ParameterDict})
_SETTINGS = (bool, int, float, str, list, tuple, dict, type(None))


def collected_outputs() -> dict[str, list[Tensor]]:
    """The lists to which transformers' hooks are adding the layers' outputs, by the output's name."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return (collector and collector.get()) or {}


def pad_id(body: nn.Module) -> int | None:
    found = getattr(body.config, "pad_token_id", None)
    return found if type(found) is int and found >= 0 else None


def is_token_loss(function: types.FunctionType) -> bool:
    """Whether this is one of transformers' losses that read only the labelled positions."""
    is_named = function.__name__ in ("ForCausalLMLoss", "ForMaskedLMLoss")
    return is_named and function.__module__ == "transformers.loss.loss_utils"


def is_routed(body: nn.Module, arguments: Mapping[str, object]) -> bool:
    """Whether the call returns router logits."""
    asked = arguments.get("output_router_logits")
    asked = getattr(body.config, "output_router_logits", False) if asked is None else asked
    return bool(asked) or ROUTER_LOGITS in collected_outputs()


def asked_of_layers(body: nn.Module, arguments: Mapping[str, object]) -> str | None:
    """What the caller wants from inside the body, other than router logits."""
    for name in ("hidden_states", "attentions"):
        asked = arguments.get(f"output_{name}")
        if getattr(body.config, f"output_{name}", False) if asked is None else asked is not False:
            return name
    return next((name for name in collected_outputs() if name != ROUTER_LOGITS), None)


def _is_shape_blind(hook: object) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    if getattr(hook, "__name__", None) in _SHAPE_BLIND_NAMES:
        return package_of(hook) in ("transformers", "peft", "trl")
    return (getattr(hook, "__module__", None) or "").startswith(_SHAPE_BLIND_MODULES)


def _require_no_onlooker(module: nn.Module) -> None:
    state, name = vars(module), type(module).__name__
    if state.get(_torch.COMPILED_CALL) or type(module).__module__.startswith(_torch.COMPILER_PACKAGE):
        raise Declined("a part of it is compiled, and would be compiled again for other numbers of tokens")
    if not all(_is_shape_blind(hook) for table in _torch.HOOK_TABLES for hook in state[table].values()):
        raise Declined(f"a hook on its {name} would see another shape")
    if "forward" in state and getattr(state["forward"], "__func__", None) is not type(module).forward:
        wrapped = getattr(state.get("_old_forward"), "__func__", None)
        if package_of(state["forward"]) != "accelerate" or wrapped is not type(module).forward:
            raise Declined(f"its {name} has a `forward` of its own, which would see another shape")


def structure_of(body: nn.Module) -> Hashable:
    """Changes when the body's modules, modes or configuration do. Declines if foreign code runs inside the body."""
    if not _torch.is_unhooked(_BLANK):
        raise Declined("a global module hook would see another shape")
    modules = [body]
    state: list[object] = []
    for module in modules:
        if children := module._modules:
            modules += [child for child in children.values() if child is not None]
        if type(module) not in _NEVER_CALLED:  # most of a LoRA model's modules are
            state += type(module), module.training
            if not _torch.is_unhooked(module) and module is not body:
                _require_no_onlooker(module)
    settings = repr([item for item in vars(body.config).items() if isinstance(item[1], _SETTINGS)])
    return hash((*state, settings))


_BLANK = nn.Module()  # only a global hook applies to it
