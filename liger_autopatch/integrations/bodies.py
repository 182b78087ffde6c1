"""Inspects a transformers model: the outputs that it collects, the hooks on it, and whether it has changed."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import version_of
from liger_autopatch.core.parallelism import parallelism_of
from liger_autopatch.core.tracing.library import is_pythons
from .models import text_config
from .patchers import function_of
from .sharding import FSDP, is_defined_in

ROUTER_LOGITS = "router_logits"
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_CAPTURING = "transformers.utils.output_capturing"
_OWN = __name__.partition(".")[0]
_REQUIRED = frozenset({"torch", "transformers", "huggingface_hub", "numpy", "packaging", "typing_extensions", _OWN})
_OPTIONAL = frozenset({"peft", "trl", "accelerate", "deepspeed", "bitsandbytes", "kernels"})
# These hooks gather weights or collect outputs, and show the script nothing.
_HARMLESS_HOOKS = (FSDP, _torch.REPLICATE_MODULE, "deepspeed.runtime.zero", _CAPTURING)
_NEVER_CALLED = frozenset({nn.ModuleDict, nn.ParameterDict})
_SETTINGS = (int, float, str, np.generic)
_BLANK = nn.Module()  # Only a global hook applies to it.
_OF_EVERY_MODULE = frozenset(vars(_BLANK))


@functools.cache
def is_library(module_name: str) -> bool:
    """Whether this is code of the training stack itself, rather than the script's or a model's remote code."""
    package = module_name.partition(".")[0]
    if package in _OPTIONAL:  # Where one is not installed, a script may have a file of that name.
        return any(importlib.metadata.distributions(name=package))
    # The methods that Python generates for a named tuple claim a module of this form.
    return package in _REQUIRED or is_pythons(module_name) or package.startswith("namedtuple_")


def _collector() -> Any:
    return getattr(sys.modules.get(_CAPTURING), "_active_collector", None)


def collected_outputs() -> dict[str, list[Tensor]]:
    """The lists to which transformers' hooks are adding the layers' outputs, by the output's name."""
    return ((collector := _collector()) and collector.get()) or {}


@contextlib.contextmanager
def collecting(lists: Mapping[str, list[Tensor] | None]) -> Iterator[None]:
    """Makes transformers' hooks add the named outputs to other lists, or to none."""
    now = collected_outputs()
    wanted = {name: found for name, found in {**now, **lists}.items() if found is not None}
    if not now and not wanted:
        yield
        return
    token = _collector().set(wanted)
    try:
        yield
    finally:
        _collector().reset(token)


def encoder_of(model: nn.Module) -> nn.Module | None:
    """The part of an encoder-decoder that its `attention_mask` is for, or None for any other model."""
    if not getattr(vars(model).get("config"), "is_encoder_decoder", False):
        return None
    encoder = model.get_encoder()  # type: ignore[operator]
    return None if encoder is model else encoder


def text_setting(model: nn.Module, name: str) -> int | None:
    found = getattr(text_config(model), name, None)
    return found if type(found) is int else None


def _is_custom(hook: object) -> bool:
    """accelerate's own hooks only move tensors, but its wrapper runs any other that it is given."""
    is_own = type(hook).__module__ == "accelerate.hooks"
    return hook is not None and (not is_own or any(map(_is_custom, getattr(hook, "hooks", ()))))


def is_watched(module: nn.Module, is_harmless: Callable[[object], bool] | None = None) -> bool:
    """Whether a hook or a compiler sees the module's tensors."""
    state = vars(module)
    if state.get(_torch.COMPILED_CALL) or type(module).__module__.startswith(_torch.COMPILER_PACKAGE):
        return True
    if "forward" in state and _is_custom(state.get("_hf_hook")):
        return True
    hooks = [hook for table in _torch.hooks_in(state) for hook in table.values()]
    hooks = hooks if is_harmless is None else [hook for hook in hooks if not is_harmless(hook)]
    return not _torch.is_unhooked(_BLANK) or not all(is_defined_in(hook, _HARMLESS_HOOKS) for hook in hooks)


def watching_parallelism(module: nn.Module) -> str:
    """`parallelism_of`, for the hooks that `is_watched` counts."""
    return parallelism_of(module, _HARMLESS_HOOKS)


def settings_of(config: object) -> Hashable:
    return hash(repr([item for item in vars(config).items() if isinstance(item[1], (*_SETTINGS, list, tuple, dict))]))


def _setting(value: object) -> Hashable:
    if isinstance(value, Tensor):  # A larger one is a weight, which sharding may replace at every step.
        return value.numel() == 1 and not value.requires_grad and (id(value), value.is_inference() or version_of(value))
    # TRL and PEFT bind the same functions anew at every step.
    return repr(value) if isinstance(value, _SETTINGS) else id(function_of(value)) if callable(value) else None


def fingerprint(model: nn.Module, names: Set[str]) -> Hashable:
    """A hash of the model's modules and hooks, and, outside its layers, of its classes and the named attributes."""
    outside, configs = [model], {}
    losses = getattr(sys.modules.get("transformers.loss.loss_utils"), "LOSS_MAPPING", {})
    state: list[object] = [_torch.is_unhooked(_BLANK), *losses.values()]
    for module in outside:
        if type(module) is not nn.ModuleList:
            outside += module.children()
        for table in (vars(module), module._buffers):
            state += [(name, _setting(table[name])) for name in (table.keys() & names) - _OF_EVERY_MODULE]
        if (config := vars(module).get("config")) is not None:
            configs[id(config)] = config
    for kind in dict.fromkeys(base for module in outside for base in type(module).__mro__[:-2]):
        members = vars(kind)
        state += [(name, id(members[name])) for name in members.keys() & names]
    return hash((*state, _modules_and_hooks(model), *map(settings_of, configs.values())))


def _modules_and_hooks(model: nn.Module) -> Hashable:
    """Adapters make thousands of modules, and the GPU waits for this loop, so it calls as little as it can.

    The layers' guards would find a new hook too late, once the layers before it had already skipped the padding.
    """
    modules: list[Any] = [model]
    called, training, unusual = [], [], []
    after, before, after_backward, before_backward = _torch.HOOK_TABLES
    compiled = _torch.COMPILED_CALL
    for module in modules:
        if module is None:
            continue
        own = module.__dict__
        if children := own["_modules"]:
            modules += children.values()
        if type(module) not in _NEVER_CALLED:
            called.append(module)
            training.append(own["training"])
            is_hooked = own[after] or own[before] or own[after_backward] or own[before_backward]
            if is_hooked or "forward" in own or compiled in own:
                unusual.append((len(called), is_watched(module), "forward" in own))
    kinds: tuple[Any, ...] = tuple(map(type, called))
    distinct = dict.fromkeys(kinds)
    # `id` runs every audit hook, and the default hash is as good.
    identities = called if all(kind.__hash__ is object.__hash__ for kind in distinct) else map(id, called)
    return tuple(identities), kinds, tuple(training), *unusual, *[kind.forward for kind in distinct]
