"""Lets TRL's `forward` pick the labelled positions for its head without waiting for the model's body.

TRL indexes by a boolean mask, whose size only the GPU knows, so it waits in forward and again in backward. Here the
positions are found before the body runs, where building the attention mask waits anyway.
"""

from __future__ import annotations

import ast
import types
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.rewriting import NotRecognised, placed_at
from liger_autopatch.core.tracing.library import home
from liger_autopatch.integrations.patchers import function_of
from . import walks
from .inserting import ANCHOR

MODULE, NAME = "trl.trainer.utils", "_fused_forward"
_FOUND = "__liger_labelled__"
_BODY = "backbone_outputs = getattr(self, backbone_attr)(*args, **kwargs)"
_MASK_VIEW = "mask.view(mask.shape + (1,) * (x.dim() - 1))"
# These must be all that the function does to make its mask.
_ASSIGNMENTS = [
    "labels = labels[:, 1:]",
    "labels = shift_labels",
    "labels = labels.to(lm_head.weight.device)",
    "mask = labels != -100",
]


class Labelled(NamedTuple):
    positions: tuple[Tensor, ...]  # their rows and their columns
    shape: tuple[int, ...]
    labels: Tensor
    version: int

    def fits(self, mask: Tensor) -> bool:
        is_alike = (mask.shape, mask.device) == (self.shape, self.labels.device)
        return is_alike and _torch.version_of(self.labels) == self.version


def find(labels: object, shift_labels: object) -> Labelled | None:
    given = labels if shift_labels is None else shift_labels
    if type(given) is not Tensor or given.ndim != 2 or given.dtype != torch.int64 or given.is_inference():
        return None
    if not walks.is_on() or torch.compiler.is_compiling():
        return None
    mask = given.cpu().numpy()[:, int(shift_labels is None) :] != -100
    positions = torch.from_numpy(np.stack(mask.nonzero())).to(given.device, non_blocking=True).unbind()
    return Labelled(positions, mask.shape, given, _torch.version_of(given))


def select(found: Labelled | None, x: Tensor, mask: Tensor) -> Tensor:
    """`x[mask]`"""
    return x[found.positions if found and found.fits(mask) and x.shape[:2] == found.shape else mask]


def scatter(found: Labelled | None, zeros: Tensor, mask: Tensor, x: Tensor) -> Tensor:
    """`zeros.masked_scatter(mask, x)`"""
    return zeros.index_put(found.positions, x) if found and found.fits(mask) else zeros.masked_scatter(mask, x)


class _Indexing(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Subscript(x, ast.Name("mask"), ast.Load()):
                call = f"select({_FOUND}, {ast.unparse(x)}, mask)"
            case ast.Call(ast.Attribute(zeros, "masked_scatter"), [mask, x], []) if ast.unparse(mask) == _MASK_VIEW:
                call = f"scatter({_FOUND}, {', '.join(map(ast.unparse, (zeros, mask, x)))})"
            case _:
                return self.generic_visit(node)
        return placed_at(node, f"{ANCHOR}.labelled.{call}").value  # type: ignore[attr-defined]


def _writes(node: ast.AST) -> bool:
    """Whether the node may replace or edit the labels or their mask."""
    match node:
        case ast.Assign(targets=targets):
            changed = [x for target in targets for x in ast.walk(target)]
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target) | ast.NamedExpr(target=target):
            changed = [*ast.walk(target)]
        case ast.Call(ast.Attribute(owner, method)) if method.endswith("_"):
            changed = [*ast.walk(owner)]
        case _:
            return False
    return any(isinstance(x, ast.Name) and x.id in ("labels", "shift_labels", "mask") for x in changed)


def change(function: ast.FunctionDef) -> None:
    statements = [ast.unparse(x) for x in function.body]
    assignments = sorted(ast.unparse(x) for x in ast.walk(function) if _writes(x))
    if statements.count(_BODY) != 1 or assignments != sorted(_ASSIGNMENTS):
        raise NotRecognised("this release has changed its code")
    at = statements.index(_BODY)
    finding = placed_at(function.body[at], f"{_FOUND} = {ANCHOR}.labelled.find(labels, shift_labels)")
    function.body[at:] = [finding, *map(_Indexing().visit, function.body[at:])]  # type: ignore[list-item]


def forward_of(model: object) -> types.FunctionType | None:
    """TRL makes the function anew for each model. PEFT may wrap that model, and accelerate the function."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    function = vars(inner).get("forward") if isinstance(inner, nn.Module) else None
    while function is not None:
        function = function_of(function)
        if isinstance(function, types.FunctionType) and (home(function), function.__code__.co_name) == (MODULE, NAME):
            return function
        function = getattr(function, "__wrapped__", None)
    return None
