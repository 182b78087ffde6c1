"""Quick equivalents of the `nn.Module` methods with which Trainer walks a whole model at every step.

torch walks with nested generators that build each module's dotted name. With LoRA's thousands of modules, Trainer's
four walks take a fifth of a step. These walk in one loop. They read the model anew each time, so they follow any change
to it, and they leave a method that has been overridden to run as it is.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import nn

from liger_autopatch.core import _torch
from liger_autopatch.core.tracing.library import home

_TORCH, _TRANSFORMERS = "torch.nn.modules.module", "transformers.modeling_utils"
# An override of `train` in these modules is harmless if it uses only these names, most of which concern Hub kernels.
_OVERRIDING_TRAIN = (_TRANSFORMERS, "torch.nn.parallel.distributed")
_NAMES_IN_TRAIN = frozenset(
    "super train training use_kernels set_use_kernels is_kernels_available kernels Mode kernels_mode INFERENCE "
    "TRAINING".split()
)
# `id` raises an audit event, and once filelock has been imported a hook written in Python gets each of those.
_identity = object.__hash__
_counts: weakref.WeakKeyDictionary[nn.Module, tuple[object, int]] = weakref.WeakKeyDictionary()


def _are_torchs(kind: type, names: Iterable[str]) -> bool:
    return all(home(getattr(kind, name)) == _TORCH for name in names)


def _has_torchs(module: nn.Module, *names: str) -> bool:
    return _are_torchs(type(module), names) and vars(module).keys().isdisjoint(names)


def _modules(model: nn.Module) -> list[nn.Module] | None:
    """`list(model.modules())`, or None if any of them has its own way of listing modules."""
    found: dict[int, nn.Module] = {}
    stack: list[nn.Module | None] = [model]
    while stack:
        module = stack.pop()
        if module is not None and (key := _identity(module)) not in found:
            found[key], state = module, module.__dict__
            if "named_modules" in state or type(children := state.get("_modules")) is not dict:
                return None
            if children:
                stack += reversed(children.values())
    modules = list(found.values())
    return modules if all(_are_torchs(kind, ["named_modules"]) for kind in set(map(type, modules))) else None


def _parameters_of(modules: list[nn.Module]) -> list[nn.Parameter]:
    found = [x for module in modules for x in module._parameters.values() if x is not None]
    return list(dict(zip(map(_identity, found), found, strict=True)).values())


def parameters(model: nn.Module) -> list[nn.Parameter] | None:
    """`list(model.parameters())`, or None if that must be called."""
    is_plain = _has_torchs(model, "parameters", "named_parameters", "_named_members")
    return _parameters_of(modules) if is_plain and (modules := _modules(model)) else None


def zero_grad(model: nn.Module) -> bool:
    """Does `model.zero_grad()`, or returns False."""
    found = parameters(model) if _has_torchs(model, "zero_grad") else None
    for parameter in found or ():
        if parameter.grad is not None:
            parameter.grad = None
    return bool(found)


def _only_sets_the_flag(kind: type[nn.Module]) -> bool:
    """Whether the class's `train` does no more than set `training` and call its children's, given no Hub kernels."""
    methods = [vars(base)["train"] for base in kind.__mro__ if "train" in vars(base)]
    return _are_torchs(kind, ("children", "named_children", "__setattr__")) and all(
        home(x) == _TORCH or (home(x) in _OVERRIDING_TRAIN and _NAMES_IN_TRAIN.issuperset(x.__code__.co_names))
        for x in methods
    )


def _train_each(modules: Iterable[nn.Module | None], plain: dict[type, bool], *mode: bool) -> None:
    """As in torch, a module with several parents is visited for each, since one of them may put it in eval mode."""
    for module in modules:
        if module is None:
            continue
        kind, state = type(module), module.__dict__
        if kind not in plain:
            plain[kind] = _only_sets_the_flag(kind)
        if not plain[kind] or state.get("training") is not True or "train" in state or state.get("_use_kernels"):
            module.train(*mode)
        elif children := state["_modules"]:
            _train_each(dict.fromkeys(children.values()), plain, True)


def train(model: nn.Module) -> bool:
    """Does `model.train()`. Only the modules in which that could have an effect are called."""
    _train_each([model], {})
    return True


def count_outside_embeddings(model: nn.Module) -> int | None:
    """`model.num_parameters(exclude_embeddings=True)`, which is called again only once the model has changed."""
    count = model.num_parameters
    owner = getattr(count, "__self__", None)  # PEFT's models hand the call on to the model that they wrap.
    if not isinstance(owner, nn.Module) or home(getattr(count, "__func__", None)) != _TRANSFORMERS:
        return None
    modules = _modules(owner) if _has_torchs(owner, "named_parameters", "_named_members") else None
    if modules is None:
        return None
    with _torch.disable_torch_function():
        sizes = [(type(x), x.dtype, x.numel()) for x in _parameters_of(modules)]
    layout = [*map(type, modules)], sizes, getattr(owner, "is_loaded_in_4bit", False)
    known = _counts.get(owner)
    if known is None or known[0] != layout:
        known = _counts[owner] = layout, count(exclude_embeddings=True)  # type: ignore[operator]
    return known[1]
