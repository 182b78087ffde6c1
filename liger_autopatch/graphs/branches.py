"""Foresees the branches of a loop over layers that does more only after some of them, as in

    for at, layer in enumerate(self.layers):
        hidden = layer(hidden)
        if at in self.tapped:
            features.append(self.merger(hidden))

The conditions are evaluated ahead, without running any code. Until one of them holds, the loop only calls its layers.
"""

from __future__ import annotations

import ast
import functools
import linecache
import operator
from collections.abc import Callable, Iterator, Mapping, Set, Sized
from types import CodeType, FrameType
from typing import NamedTuple

from torch import Tensor

_Value = Callable[[Mapping[str, object]], object]  # It takes a function's variables.
_ATOMS = frozenset({int, bool, str, type(None)})
_BUILTINS = frozenset({"enumerate", "len", "range"})
_COMPARISONS: dict[type, Callable[..., bool]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.In: lambda x, xs: x in xs, ast.NotIn: lambda x, xs: x not in xs,
}  # fmt: skip
_LOOKING_UP = (ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Tuple, ast.keyword, ast.Load)


class _Unforeseeable(Exception):
    pass


class _Loop(NamedTuple):
    counter: str
    before: list[_Value]  # the conditions of the branches before the layer's call
    after: list[_Value]


def _plain(value: object) -> object:
    """A value that can be tested and compared without running a method written in Python."""
    if type(value) in _ATOMS or type(value) is range:
        return value
    if (type(value) is list or type(value) is tuple) and _ATOMS.issuperset(map(type, value)):
        return value
    raise _Unforeseeable


def _length(value: object) -> int:
    if isinstance(value, Sized) and type(value) in (list, tuple, range, Tensor):
        return len(value)
    raise _Unforeseeable


def _range(end: object) -> range:
    if type(end) is not int:
        raise _Unforeseeable
    return range(end)


def _attribute(owner: object, name: str) -> object:
    """An instance's own attribute, which no property hides."""
    if type(owner).__getattribute__ is not object.__getattribute__ or hasattr(type(owner), name):
        raise _Unforeseeable
    return vars(owner)[name]


def _compile(node: ast.expr, changing: Set[str]) -> _Value:
    """`changing` are the variables whose later values are not known."""
    part = functools.partial(_compile, changing=changing)
    match node:
        case ast.Constant(constant):
            return lambda _: constant
        case ast.Name(name) if name not in changing:
            return operator.itemgetter(name)
        case ast.Attribute(owner, name):
            x = part(owner)
            return lambda given: _attribute(x(given), name)
        case ast.UnaryOp(ast.Not(), operand):
            x = _compile_test(operand, changing)
            return lambda given: not x(given)
        case ast.Compare(left, [ast.Is() | ast.IsNot() as kind], [ast.Constant(None)]):
            x, wants_none = part(left), isinstance(kind, ast.Is)
            return lambda given: (x(given) is None) == wants_none
        case ast.Compare(left, [kind], [right]) if type(kind) in _COMPARISONS:
            x, y, compare = part(left), part(right), _COMPARISONS[type(kind)]
            return lambda given: compare(_plain(x(given)), _plain(y(given)))
        case ast.Call(ast.Name("len"), [argument], []):
            x = part(argument)
            return lambda given: _length(x(given))
        case ast.Call(ast.Name("range"), [argument], []):
            x = part(argument)
            return lambda given: _range(x(given))
    raise _Unforeseeable


def _compile_test(node: ast.expr, changing: Set[str]) -> _Value:
    if isinstance(node, ast.BoolOp):
        tests, join = [_compile_test(x, changing) for x in node.values], all if isinstance(node.op, ast.And) else any
        return lambda given: join(test(given) for test in tests)
    value = _compile(node, changing)
    return lambda given: bool(_plain(value(given)))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _source_of(code: CodeType) -> ast.AST:
    """The syntax of the code's file, if that still compiles to this code."""
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    if code not in _codes_in(compile(tree, code.co_filename, "exec", dont_inherit=True)):
        raise _Unforeseeable
    return tree


def _read(loop: ast.For, at: int) -> _Loop:
    """Statement `at` must be the layer's call. Each of the others must be an `if`, or pass the result on."""
    match loop.target, loop.iter:
        case ast.Tuple([ast.Name(counter), ast.Name(layer)]), ast.Call(ast.Name("enumerate")):
            pass
        case _:
            raise _Unforeseeable
    match loop.body[at]:
        case ast.Assign([ast.Name(result)], ast.Call(ast.Name(called), [ast.Name(hidden), *args], keywords)):
            given = [x for argument in (*args, *keywords) for x in ast.walk(argument)]
        case _:
            raise _Unforeseeable
    if called != layer or not all(isinstance(x, _LOOKING_UP) for x in given):
        raise _Unforeseeable
    before, after = loop.body[:at], loop.body[at + 1 :]
    if result != hidden:
        if not after or ast.unparse(after[0]) != f"{hidden} = {result}":
            raise _Unforeseeable
        after = after[1:]

    def condition(statement: ast.stmt) -> _Value:
        if not isinstance(statement, ast.If) or statement.orelse:
            raise _Unforeseeable
        return _compile_test(statement.test, {layer, result, hidden})

    return _Loop(counter, [*map(condition, before)], [*map(condition, after)])


@functools.lru_cache(maxsize=256)
def _loop_at(code: CodeType, line: int) -> _Loop | None:
    if "enumerate" not in code.co_names or _BUILTINS & {*code.co_varnames, *code.co_cellvars, *code.co_freevars}:
        return None
    try:
        found = [
            (loop, at)
            for loop in ast.walk(_source_of(code))
            if isinstance(loop, ast.For)
            for at, statement in enumerate(loop.body)
            if statement.lineno <= line <= (statement.end_lineno or 0)
        ]
        return _read(*found[0]) if len(found) == 1 else None
    except (_Unforeseeable, SyntaxError, ValueError):
        return None


def calls_in_a_row(frame: FrameType, most: int) -> int:
    """How many layers the frame's loop will call with nothing in between, from the current one on. 0 if unknown."""
    loop = _loop_at(frame.f_code, frame.f_lineno)
    if loop is None or not frame.f_globals.keys().isdisjoint(_BUILTINS):
        return 0
    count = 1
    if most > 1:
        variables = dict(frame.f_locals)
        try:
            while count < most and not any(test(variables) for test in loop.after):
                variables[loop.counter] += 1
                if any(test(variables) for test in loop.before):
                    break
                count += 1
        except (_Unforeseeable, KeyError, TypeError):  # The branch may be taken.
            pass
    return count
