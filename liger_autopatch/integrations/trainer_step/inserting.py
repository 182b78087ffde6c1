"""Inserts shortcuts into the syntax tree of a library's function."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from liger_autopatch.core.dispatch.rewriting import NotRecognised, placed_at

ANCHOR = "__liger_trainer_step__"  # Rewritten code finds this package by a global of this name.


class Shortcut(NamedTuple):
    """It is tried first, and the library's own code runs if it gives a false value."""

    code: str  # the library's call or `if` statement, which must have this very syntax tree
    instead: str  # an expression, which may use the method's variables


def _unwrapped(statement: ast.stmt) -> ast.AST:
    return statement.value if isinstance(statement, ast.Expr) else statement


class _Inserter(ast.NodeTransformer):
    def __init__(self, shortcuts: Sequence[Shortcut]) -> None:
        self.by_tree = {ast.dump(_unwrapped(ast.parse(textwrap.dedent(x.code)).body[0])): x for x in shortcuts}
        self.unmatched = set(shortcuts)

    def visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, (ast.Call, ast.If)) or (shortcut := self.by_tree.get(ast.dump(node))) is None:
            return self.generic_visit(node)
        self.unmatched.discard(shortcut)
        instead = _unwrapped(placed_at(node, shortcut.instead))
        assert isinstance(instead, ast.expr)
        if isinstance(node, ast.Call):
            return ast.copy_location(ast.BoolOp(ast.Or(), [instead, node]), node)
        return ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), instead), [node], []), node)


def insert_shortcuts(shortcuts: Sequence[Shortcut], method: ast.FunctionDef) -> None:
    inserter = _Inserter(shortcuts)
    inserter.generic_visit(method)
    if inserter.unmatched:
        raise NotRecognised("this release has changed its code")
