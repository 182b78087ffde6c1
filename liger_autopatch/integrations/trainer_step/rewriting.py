"""Puts a shortcut before one statement or expression in a library's function, and leaves the rest of its code alone.

A shortcut is tried first, and the original code runs if it returns a false value. Code is matched by its whole syntax
tree, so a release that has changed it is not touched. Line numbers stay the same, and so do tracebacks.
"""

from __future__ import annotations
import __future__

import ast
import inspect
import textwrap
import types
from collections.abc import Sequence
from typing import NamedTuple


class Shortcut(NamedTuple):
    code: str  # the library's statement or expression
    instead: str  # an expression, which may use the function's variables


class NotRecognised(Exception):
    """The message completes "it is left alone because ..."."""


def _shape(node: ast.AST) -> str:
    return ast.dump(node.value if isinstance(node, ast.Expr) else node)


class _Inserter(ast.NodeTransformer):
    def __init__(self, shortcuts: Sequence[Shortcut]) -> None:
        self.by_shape = {_shape(ast.parse(textwrap.dedent(x.code)).body[0]): x for x in shortcuts}
        self.unmatched = set(shortcuts)

    def visit(self, node: ast.AST) -> ast.AST:
        shortcut = self.by_shape.get(ast.dump(node)) if isinstance(node, (ast.Call, ast.If)) else None
        if shortcut is None:
            return self.generic_visit(node)
        self.unmatched.discard(shortcut)
        instead = ast.parse(shortcut.instead, mode="eval").body
        for part in ast.walk(instead):
            ast.copy_location(part, node)
        if isinstance(node, ast.expr):
            return ast.copy_location(ast.BoolOp(ast.Or(), [instead, node]), node)
        assert isinstance(node, ast.stmt)
        return ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), instead), [node], []), node)


def _compiled(method: ast.stmt, class_name: str, like: types.CodeType) -> types.CodeType:
    """It is compiled inside a class, where `super()` works, and with the `__future__` imports of its file."""
    module = ast.parse(f"class {class_name}: pass")
    module.body[0].body = [method]  # type: ignore[attr-defined]
    flags = like.co_flags & __future__.annotations.compiler_flag
    outer = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True)
    [owner] = [x for x in outer.co_consts if isinstance(x, types.CodeType)]
    return next(x for x in owner.co_consts if isinstance(x, types.CodeType) and x.co_name == like.co_name)


def _vocabulary(code: types.CodeType) -> object:
    """Bytecode cannot be compared, since it also depends on the imports of the file around the function."""
    constants = [x for x in code.co_consts if isinstance(x, (int, float))]
    return code.co_names, code.co_varnames, code.co_freevars, constants


def with_shortcuts(code: types.CodeType, class_name: str, shortcuts: Sequence[Shortcut]) -> types.CodeType:
    """A method's code with these shortcuts. Raises NotRecognised unless each has its place."""
    try:
        lines, first = inspect.getsourcelines(code)
        [method] = ast.parse("if True:\n" + "".join(lines)).body[0].body  # type: ignore[attr-defined]
    except (OSError, SyntaxError, ValueError):
        raise NotRecognised("its source cannot be read") from None
    ast.increment_lineno(method, first - 2)
    is_same_method = isinstance(method, ast.FunctionDef) and method.name == code.co_name
    if not is_same_method or _vocabulary(_compiled(method, class_name, code)) != _vocabulary(code):
        raise NotRecognised("its source file is not the code that runs")
    inserter = _Inserter(shortcuts)
    inserter.generic_visit(method)
    if inserter.unmatched:
        raise NotRecognised("this release has changed its code")
    return _compiled(method, class_name, code)
