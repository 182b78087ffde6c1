"""Recompiles one function of a library from its source, with a small change. Its line numbers stay the same."""

from __future__ import annotations
import __future__

import ast
import inspect
import types
import weakref
from collections.abc import Callable, Mapping

from liger_autopatch.core.tracing.library import home


class NotRecognised(Exception):
    """The message completes "it is left alone: ..."."""


def placed_at(node: ast.AST, source: str) -> ast.stmt:
    """A new statement, on the node's line."""
    [statement] = ast.parse(source).body
    for part in ast.walk(statement):
        ast.copy_location(part, node)
    return statement


def _compiled(method: ast.FunctionDef, like: types.FunctionType) -> types.CodeType:
    """It is compiled in a class or a function like the one around it, and with the `__future__` imports of its file."""
    (name, is_nested, _), code = like.__qualname__.partition("."), like.__code__
    is_closure = code.co_flags & inspect.CO_NESTED
    module = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass" if is_closure else f"class {name}: pass")
    (module.body[0] if is_nested else module).body = [method]  # type: ignore[union-attr]
    flags = code.co_flags & __future__.annotations.compiler_flag
    outer = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True)
    [owner] = [x for x in outer.co_consts if isinstance(x, types.CodeType)] if is_nested else [outer]
    return next(x for x in owner.co_consts if isinstance(x, types.CodeType) and x.co_name == method.name)


def _vocabulary(code: types.CodeType) -> object:
    """Bytecode cannot be compared, since it also depends on the imports of the file around the method."""
    numbers = [x for x in code.co_consts if isinstance(x, (int, float))]
    return code.co_name, code.co_names, code.co_varnames, code.co_freevars, numbers


class Rewrites:
    """The functions that one feature has changed, so that it can restore them and no others."""

    def __init__(self, names: Mapping[str, object] | None = None) -> None:
        self._names = names or {}  # The new code uses these globals.
        self._originals: weakref.WeakKeyDictionary[types.FunctionType, types.CodeType] = weakref.WeakKeyDictionary()

    def rewrite(
        self, function: object, package: str, change: Callable[[ast.FunctionDef], None], unwraps: bool = True
    ) -> None:
        """Changes a function in place, if its code is that package's own. Raises NotRecognised otherwise."""
        if not isinstance(function, types.FunctionType):
            raise NotRecognised("this release does not have it")
        function = inspect.unwrap(function) if unwraps else function
        if not f"{home(function)}.".startswith(f"{package}."):
            raise NotRecognised(f"{home(function)} has replaced it")
        if function in self._originals:
            return
        try:
            lines, first = inspect.getsourcelines(function.__code__)
            opening = "if True:\n" if lines[0][0].isspace() else "\n"  # Dedenting would change its strings.
            [statement] = ast.parse(opening + "".join(lines)).body
            method = statement.body[0] if isinstance(statement, ast.If) else statement
            ast.increment_lineno(method, first - 2)
            if not isinstance(method, ast.FunctionDef) or (
                _vocabulary(_compiled(method, function)) != _vocabulary(function.__code__)
            ):
                raise NotRecognised("its source file is not the code that runs")
            change(method)
            code = _compiled(method, function)
        except (OSError, SyntaxError, ValueError):
            raise NotRecognised("its source cannot be read") from None
        function.__globals__.update(self._names)
        self._originals[function], function.__code__ = function.__code__, code

    def restore(self) -> None:
        """The globals stay, since a callback may deactivate the kernels while rewritten code is running."""
        while self._originals:
            function, code = self._originals.popitem()
            function.__code__ = code
