"""Finds scans that a model file writes as Python loops, by reading its source. What it finds is only reported."""

from __future__ import annotations

import ast
import functools
import inspect
from types import ModuleType
from typing import NamedTuple


def _names(node: ast.AST, context: type[ast.expr_context] = ast.Load) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, context)}


def _is_scan(loop: ast.AST) -> bool:
    """It counts along an axis other than the batch's, and scales a value that the last round left."""
    if not (isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call) and "range" in _names(loop.iter.func)):
        return False
    parts, places = list(ast.walk(loop)), _names(loop.target, ast.Store)
    assigned_at: dict[str, int] = {}
    for line in sorted((part for part in parts if isinstance(part, ast.Assign)), key=lambda part: part.lineno):
        for name in _names(line, ast.Store):
            assigned_at.setdefault(name, line.end_lineno or line.lineno)
            places |= {name} if _names(line.value) & places else set()
    indices = [part.slice for part in parts if isinstance(part, ast.Subscript)]
    inner_axes = [axis for index in indices if isinstance(index, ast.Tuple) for axis in index.elts[1:]]
    products = [part for part in parts if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mult)]
    is_carried = any(product.lineno <= assigned_at.get(name, 0) for product in products for name in _names(product))
    return is_carried and any(_names(axis) & places for axis in inner_axes)


class _Definition(NamedTuple):
    has_scan: bool
    functions: set[str]  # of the same file, that it names


@functools.cache
def _definitions(file: ModuleType) -> dict[str, _Definition]:
    try:
        tree = ast.parse(inspect.getsource(file))
    except (OSError, TypeError, SyntaxError):  # a notebook, or a file that has changed
        return {}
    named = [node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    named = [node for node in named if node.name in vars(file)]
    functions = {node.name for node in named if isinstance(node, ast.FunctionDef)}
    return {node.name: _Definition(any(map(_is_scan, ast.walk(node))), _names(node) & functions) for node in named}


def scans_reached(file: ModuleType, classes: set[str]) -> list[str]:
    """Which of these classes have a scan, and which of the functions that they lead to."""
    definitions = _definitions(file)
    reached = classes & definitions.keys()
    while more := {name for each in reached for name in definitions[each].functions} - reached:
        reached |= more
    return sorted(name for name in reached if definitions[name].has_scan)
