"""Quick equivalents of the `nn.Module` methods with which Trainer walks a whole model at every step.

torch walks with nested generators that build each module's dotted name. With LoRA's thousands of modules, Trainer's
four walks take a fifth of a step. These keep a flat list of the modules during an epoch, and compare it with the model
at each use, so they follow any change to it. A method that has been overridden runs as it is.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, islice
from operator import attrgetter
from typing import NamedTuple, TypeVar, cast

import torch
from torch import nn

from liger_autopatch.core import _torch
from liger_autopatch.core.selection import selection
from liger_autopatch.core.tracing.library import home

T = TypeVar("T")
_TORCH, _TRANSFORMERS = "torch.nn.modules.module", "transformers.modeling_utils"
# An override of `train` in these modules is harmless if it uses only these names, most of which concern Hub kernels.
_OVERRIDING_TRAIN = (_TRANSFORMERS, "torch.nn.parallel.distributed")
_NAMES_IN_TRAIN = frozenset(
    "super train training use_kernels set_use_kernels is_kernels_available kernels Mode kernels_mode INFERENCE "
    "TRAINING".split()
)
# `id` raises an audit event, and once filelock has been imported a hook written in Python gets each of those.
_identity = object.__hash__


class Tree(NamedTuple):
    """A model's modules. The lists are in the order of `model.modules()`."""

    modules: list[nn.Module]
    kinds: list[type]
    states: list[dict]  # each one's `__dict__`
    links: object  # what `_links` gave
    distinct_kinds: set[type]
    results: dict[str, tuple[object, object]]  # See `remembered`.


class _Epoch(threading.local):
    trees: dict[int, Tree] | None = None  # They hold their modules, so they are dropped when the epoch ends.
    own: set[int] | None = None  # If it is set, only the modules with these identities get a tree.


_epoch = _Epoch()


@contextlib.contextmanager
def epoch(is_on: bool, *models: object) -> Iterator[None]:
    """`models` are the trainer's own. A tree of any other, such as a callback's copy, would keep that one alive."""
    own = {_identity(x) for model in models if is_on and isinstance(model, nn.Module) for x in model.modules()}
    outer, _epoch.trees, _epoch.own = (_epoch.trees, _epoch.own), {} if is_on else None, own if models else None
    try:
        yield
    finally:
        _epoch.trees, _epoch.own = outer


def is_on() -> bool:
    """Whether this thread is inside an epoch of a trainer whose model has `trainer`."""
    return _epoch.trees is not None and not selection.disabled


def _are_torchs(kind: type, names: Iterable[str]) -> bool:
    return all(home(getattr(kind, name)) == _TORCH for name in names)


def _has_torchs(module: nn.Module, *names: str) -> bool:
    return _are_torchs(type(module), names) and vars(module).keys().isdisjoint(names)


def _links(states: list[dict]) -> object:
    """The size and the ordered contents of each table of children. `get_referents` is 4 x as fast as iterating."""
    tables = [state["_modules"] for state in states]
    return [*map(len, tables)], gc.get_referents(*tables)


def _new_tree(model: nn.Module) -> Tree | None:
    found: dict[int, nn.Module] = {}
    stack: list[nn.Module | None] = [model]
    while stack:
        module = stack.pop()
        if module is not None and (key := _identity(module)) not in found:
            found[key], state = module, module.__dict__
            if type(state.get("_modules")) is not dict:
                return None
            stack += reversed(state["_modules"].values())
    modules = [*found.values()]
    kinds, states = [*map(type, modules)], [*map(vars, modules)]
    return Tree(modules, kinds, states, _links(states), set(kinds), {})


def _is_current(tree: Tree) -> bool:
    tree.states[:] = [module.__dict__ for module in tree.modules]
    return [*map(type, tree.modules)] == tree.kinds and _links(tree.states) == tree.links


def tree_of(model: nn.Module) -> Tree | None:
    """None outside an epoch, for another model than the trainer's, or if a module lists modules in its own way."""
    trees = _epoch.trees
    if trees is None or selection.disabled or not isinstance(model, nn.Module) or not _has_torchs(model, "modules"):
        return None
    if _epoch.own is not None and _identity(model) not in _epoch.own:
        return None
    tree = trees.get(_identity(model))
    if tree is not None and not _is_current(tree):
        trees.clear()  # The others may hold a module that has been removed.
        tree = None
    if (tree := tree or _new_tree(model)) is None:
        return None
    trees[_identity(model)] = tree
    is_plain = all(home(kind.named_modules) == _TORCH for kind in tree.distinct_kinds)  # type: ignore[attr-defined]
    return tree if is_plain and not [state for state in tree.states if "named_modules" in state] else None


def remembered(tree: Tree, name: str, inputs: object, compute: Callable[[], T]) -> T:
    """The result of a library's function, which is called again only once the tree or these inputs have changed."""
    known = tree.results.get(name)
    if known is None or known[0] != inputs:
        known = tree.results[name] = inputs, compute()
    return cast(T, known[1])


def instances_in(tree: Tree, classes: type | tuple[type, ...]) -> Iterator[nn.Module]:
    chosen = {kind for kind in tree.distinct_kinds if issubclass(kind, classes)}
    return compress(tree.modules, map(chosen.__contains__, tree.kinds) if chosen else ())


def instances(model: nn.Module, classes: type | tuple[type, ...]) -> Iterator[nn.Module]:
    """`model.modules()`, perhaps without those that are not instances of the classes."""
    return model.modules() if (tree := tree_of(model)) is None else instances_in(tree, classes)


def having(model: nn.Module, name: str) -> Iterator[nn.Module]:
    """`model.modules()`, perhaps without those that lack the attribute."""
    stock, first = iter(model.modules()), 2
    yield from islice(stock, first)  # A search for a flag that is set usually ends at the model's body.
    if (tree := tree_of(model)) is None:
        yield from stock
        return
    chosen = {kind for kind in tree.distinct_kinds if hasattr(kind, name) or not _are_torchs(kind, ["__getattr__"])}
    yield from [
        module
        for module, kind, x in islice(zip(tree.modules, tree.kinds, tree.states, strict=True), first, None)
        if name in x or kind in chosen or name in x["_modules"] or name in x["_parameters"] or name in x["_buffers"]
    ]


def _parameters_in(tree: Tree) -> list[nn.Parameter]:
    found = [x for state in tree.states if (table := state["_parameters"]) for x in table.values() if x is not None]
    return list(dict(zip(map(_identity, found), found, strict=True)).values())


def parameters(model: nn.Module) -> list[nn.Parameter] | None:
    """`list(model.parameters())`, or None if that must be called."""
    is_plain = _has_torchs(model, "parameters", "named_parameters", "_named_members")
    return _parameters_in(tree) if is_plain and (tree := tree_of(model)) else None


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


def _is_training(tree: Tree) -> bool:
    others = [x for x in tree.states if x.get("training") is not True or "train" in x or x.get("_use_kernels")]
    return not others and all(map(_only_sets_the_flag, tree.distinct_kinds))


def train(model: nn.Module) -> bool:
    """Does `model.train()`. Only the modules in which that could have an effect are called."""
    if (tree := tree_of(model)) is None or not _is_training(tree):
        _train_each([model], {})
    return True


def count_outside_embeddings(model: nn.Module) -> int | None:
    """`model.num_parameters(exclude_embeddings=True)`, which is called again only once the model has changed."""
    count = model.num_parameters
    owner = getattr(count, "__self__", None)  # PEFT's models hand the call on to the model that they wrap.
    if not isinstance(owner, nn.Module) or home(getattr(count, "__func__", None)) != _TRANSFORMERS:
        return None
    tree = tree_of(owner) if _has_torchs(owner, "named_parameters", "_named_members") else None
    if tree is None:
        return None
    found = _parameters_in(tree)
    with _torch.disable_torch_function():
        sizes = [[*map(read, found)] for read in (type, attrgetter("dtype"), torch.Tensor.numel)]
    layout = sizes, getattr(owner, "is_loaded_in_4bit", False)
    return remembered(tree, "count", layout, lambda: count(exclude_embeddings=True))  # type: ignore[operator]
