"""The guards of one recording, compiled into one function of the call's `args` and `kwargs`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence

import torch

Check = Callable[[Sequence[object], Mapping[str, object]], bool]
_COMPARED_BY_VALUE = (numbers.Number, str, bytes, range, torch.device)
_SOURCE = """
def check(args, kwargs):
    try:
{body}
        return True
    except Exception:
        return False
"""


class Checks:
    """Statements in the order in which the code read its state, so each may rely on those before it."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._sizes: set[str] = set()
        self._variables: dict[str, str] = {}
        self._constants: dict[str, object] = {}

    def constant(self, value: object) -> str:
        """A name for this very object, which the compiled function keeps alive."""
        self._constants[name := f"c{id(value)}"] = value
        return name

    def provide(self, names: Mapping[str, object]) -> None:
        self._constants.update(names)

    def bind(self, expression: str) -> str:
        """A variable for the expression, so that it is evaluated once."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = name = f"v{len(self._variables)}"
            self._lines[f"{name} = {expression}"] = None
        return self._variables[expression]

    def require(self, condition: str, outcome: bool = True) -> bool:
        """Guard that the condition has this outcome, and return the outcome."""
        self._lines[f"if {'not ' * outcome}({condition}): return False"] = None
        return outcome

    def require_size(self, condition: str) -> None:
        """A guard on a tensor's shape, which a refusal for another reason can do without."""
        self._sizes.add(f"if not ({condition}): return False")
        self.require(condition)

    def require_same(self, expression: str, value: object) -> None:
        """The same object, or an equal number or string of the same type."""
        name = self.constant(value)
        if isinstance(value, _COMPARED_BY_VALUE) and type(value) is not bool:
            self.require(f"(x := {expression}) is {name} or type(x) is {self.constant(type(value))} and x == {name}")
        elif expression != name:
            self.require(f"{expression} is {name}")

    def compile(self, with_sizes: bool = True) -> Check:
        """A guard that raises, as on a deleted attribute, has failed."""
        body = "".join(f"        {line}\n" for line in self._lines if with_sizes or line not in self._sizes)
        scope: dict = dict(self._constants)
        exec(compile(_SOURCE.format(body=body), "<guards of a layer plan>", "exec"), scope)
        return scope.pop("check")
