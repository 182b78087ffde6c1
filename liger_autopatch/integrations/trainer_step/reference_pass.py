"""Shortens the walks over all modules with which TRL prepares a reference pass, and undoes that afterwards.

TRL unwraps the model, and turns its checkpointing and its adapters off and on again. The libraries' own code still
makes each change, but their loops get only the modules on which they would act.
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn

from liger_autopatch.core.dispatch.rewriting import NotRecognised, placed_at
from liger_autopatch.core.tracing.library import home
from . import walks
from .inserting import ANCHOR, Shortcut, insert_shortcuts

_MODEL, _TUNERS, _OTHER = "peft.peft_model", "peft.tuners.tuners_utils", "peft.utils.other"
_WALKS = {"isinstance": "instances", "hasattr": "having"}  # by the test with which a loop begins
_LISTING = ("parameters", "named_parameters", "_named_members", "named_modules")
Change = Callable[[ast.FunctionDef], None]


def _loops(method: ast.FunctionDef) -> Iterator[tuple[ast.For | ast.comprehension, ast.expr]]:
    """Each loop that does nothing for an item unless some condition holds, with that condition."""
    for node in ast.walk(method):
        match node:
            case ast.For(body=[ast.If(test=ast.UnaryOp(ast.Not(), test), body=[ast.Continue()]), *_]):
                yield node, test
            case ast.For(body=[ast.If(test=test, orelse=[])]):
                yield node, test
            case ast.Call(ast.Name("any"), [ast.GeneratorExp(test, [ast.comprehension(ifs=[]) as loop])]):
                yield loop, test


def _uses(name: str, node: ast.AST) -> int:
    return sum(isinstance(part, ast.Name) and part.id == name for part in ast.walk(node))


def narrow_loops(method: ast.FunctionDef) -> None:
    """Rewrites the loops over `modules()` that begin with `isinstance` or `hasattr`. They keep that test."""
    is_changed = False
    for loop, test in list(_loops(method)):
        first = test.values[0] if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else test
        match loop.target, loop.iter, first:
            case (
                ast.Name(item),
                ast.Call(ast.Attribute(model, "modules"), [], []),
                ast.Call(ast.Name(function), [ast.Name(tested), wanted], []),
            ) if function in _WALKS and tested == item and not _uses(item, wanted):
                if isinstance(loop, ast.For) and _uses(item, loop) != _uses(item, method):
                    continue  # Later code could read the last module.
                call = f"{ANCHOR}.walks.{_WALKS[function]}({ast.unparse(model)}, {ast.unparse(wanted)})"
                loop.iter, is_changed = placed_at(loop.iter, call).value, True  # type: ignore[attr-defined]
    if not is_changed:
        raise NotRecognised("this release has changed its code")


def status(model: nn.Module) -> object:
    """`model.get_model_status()`, of which only the field `enabled` is up to date, or None."""
    stock = model.get_model_status
    if (
        not isinstance(stock, types.MethodType)
        or home(stock.__func__) != _MODEL
        or (tree := walks.tree_of(model)) is None
    ):
        return None
    classes = sys.modules[_TUNERS].BaseTunerLayer, sys.modules[_OTHER].AuxiliaryTrainingWrapper
    flags = [layer.disable_adapters for layer in walks.instances_in(tree, classes)]
    return walks.remembered(tree, "status", flags, stock)


def _shorten_status(method: ast.FunctionDef) -> None:
    code, layer_status = ast.unparse(method), getattr(sys.modules[_MODEL], "get_layer_status", None)
    reads_one_field = _uses("model_status", method) == 1 + code.count("model_status.enabled")
    is_named = code.count("get_model_status") == code.count("model_status = self.get_model_status()") == 1
    is_of_flags = layer_status and "enabled=not module.disable_adapters," in inspect.getsource(layer_status)
    if not (reads_one_field and is_named and is_of_flags):
        raise NotRecognised("this release has changed its code")
    insert_shortcuts([Shortcut("self.get_model_status()", f"{ANCHOR}.reference_pass.status(self)")], method)


def linear_parameters(layer: nn.Module) -> list[nn.Parameter] | None:
    """`list(layer.parameters())` for an adapter's plain matrix, or None."""
    state = layer.__dict__
    if type(layer) is not nn.Linear or state["_modules"] or not state.keys().isdisjoint(_LISTING) or not walks.is_on():
        return None
    return [x for x in state["_parameters"].values() if x is not None]


@functools.cache
def _once(function: Callable[[], bool]) -> bool:
    return function()


def is_installed(is_available: Callable[[], bool]) -> bool:
    """accelerate parses the package's metadata at each call."""
    return walks.is_on() and _once(is_available)


def _shortcut(code: str, call: str) -> Change:
    return functools.partial(insert_shortcuts, [Shortcut(code, f"{ANCHOR}.reference_pass.{call}")])


class Place(NamedTuple):
    module: str
    owner: str | None  # the class, for a method
    name: str
    change: Change = narrow_loops


_PLACES = [
    Place("accelerate.utils.other", None, "has_compiled_regions"),
    Place(
        "accelerate.utils.modeling", None, "is_peft_model",
        _shortcut("is_peft_available()", "is_installed(is_peft_available)"),
    ),
    Place("transformers.modeling_utils", "PreTrainedModel", "is_activation_checkpointing"),
    Place("transformers.modeling_utils", "PreTrainedModel", "_set_gradient_checkpointing"),
    Place("transformers.modeling_utils", "PreTrainedModel", "enable_input_require_grads"),
    Place(_MODEL, "PeftModel", "disable_adapter", _shorten_status),
    Place(_TUNERS, "BaseTuner", "_enable_adapter_layers"),
    Place(_OTHER, None, "_set_layer_requires_grad", _shortcut("layer.parameters()", "linear_parameters(layer)")),
    # A reference that is a second adapter is switched to, and back from, by these.
    Place(_OTHER, None, "_set_adapter"),
    Place(_TUNERS, None, "set_adapter"),
]  # fmt: skip
_EARLIER_NAMES = {"is_activation_checkpointing": "is_gradient_checkpointing"}  # before transformers 5.23


def changes() -> Iterator[tuple[type | types.ModuleType, str, str, Change]]:
    """Each function's owner, name and module, with its change, in the libraries that the program has imported."""
    for module, kind, name, change in _PLACES:
        if (library := sys.modules.get(module)) is not None:
            owner = getattr(library, kind or "", library)
            yield owner, name if hasattr(owner, name) else _EARLIER_NAMES.get(name, name), module, change
