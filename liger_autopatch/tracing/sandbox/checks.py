"""The guards of one recording, compiled into one function of the call's `args` and `kwargs`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

Check = Callable[[Sequence[object], Mapping[str, object]], bool]
_COMPARED_BY_VALUE = (int, float, complex, str, bytes, range)


class Checks:
    """Statements in the order in which the code read its state, so each may rely on those before it."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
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

    def require_same(self, expression: str, value: object) -> None:
        """The same object, or an equal number or string of the same type."""
        name = self.constant(value)
        if type(value) in _COMPARED_BY_VALUE or type(value).__name__ == "device":
            self.require(f"(x := {expression}) is {name} or type(x) is {self.constant(type(value))} and x == {name}")
        elif expression != name:
            self.require(f"{expression} is {name}")

    def compile(self) -> Check:
        """A guard that raises, as on a deleted attribute, has failed."""
        body = "".join(f"        {line}\n" for line in self._lines)
        source = f"def check(args, kwargs):\n    try:\n{body}        return True\n    except Exception:\n        return False"
        scope: dict = dict(self._constants)
        exec(compile(source, "<guards of a layer plan>", "exec"), scope)
        return scope.pop("check")
