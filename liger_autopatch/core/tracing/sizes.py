"""Sizes that vary with the batch. Stand-ins have a small prime in place of each, which identifies it in any shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from .graph import Node, Path
from .guards import Guards
from .recording import Abort

_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 67, 71, 73, 79, 83)
DEPENDS_ON_SHAPE = "what it does depends on the batch's shape"
_LONG = 60
_LONGEST_FORMULA = 4000  # characters
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/", "pow": "**"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
AddStep = Callable[[Callable[..., object], tuple[object, ...]], Node | None]


class UnknownSize(Abort):
    def __init__(self) -> None:
        super().__init__("it branches on a size that cannot be worked out from its arguments' sizes")


class Dim(NamedTuple):
    size: int  # its value among the stand-ins
    formula: str | None  # Python over the guards' variables, or None if it is not known
    is_product: bool = False  # It is a constant times any number of the call's sizes.
    is_constant: bool = False

    @classmethod
    def constant(cls, size: int) -> Dim:
        return cls(size, f"({size!r})", type(size) is int, True)

    @classmethod
    def computed(cls, size: int, template: str, *operands: Dim) -> Dim:
        formulas = [operand.formula for operand in operands]
        formula = f"({template.format(*formulas)})"
        return cls(size, None if None in formulas or len(formula) > _LONGEST_FORMULA else formula)


def common(*sizes: int) -> int:
    """The one value of several formulas that could not be told apart. Raises ValueError if they differ."""
    (size,) = set(sizes)
    return size


FORMULA_NAMES = {"common": common, "inf": math.inf}


class Symbols:
    """The sizes of one call, each under the name of the guards' variable that holds it."""

    def __init__(self, guards: Guards, widths: set[int], add_step: AddStep, allows_branches: bool) -> None:
        self.guards, self.add_step, self.allows_branches = guards, add_step, allows_branches
        guards.provide(FORMULA_NAMES)
        self.real: dict[str, int] = {}
        self.primes: dict[str, int] = {}
        self.compared: set[str] = set()  # the conditions that a branch depended on
        self._unused = [prime for prime in _PRIMES if all(width % prime for width in widths if width)]

    def declare(self, expression: str, real: int, is_long: bool = False) -> str:
        """Names a size and gives it a prime. A long one is unlikely to be confused with a small constant."""
        prime = next((prime for prime in self._unused if prime > _LONG * is_long), None)
        if prime is None:
            raise Abort("its arguments have too many different sizes")
        self._unused.remove(prime)
        name = self.guards.bind_if_used(expression)
        self.real[name], self.primes[name] = real, prime
        return name

    def varies(self, size: int) -> bool:
        return size > 0 and any(size % prime == 0 for prime in self.primes.values())

    def product(self, size: int) -> Dim:
        """A stand-in's size, read as a product of the call's sizes and a constant."""
        rest, factors = size, []
        for name, prime in self.primes.items():
            while rest and rest % prime == 0:
                rest //= prime
                factors.append(name)
        return Dim(size, f"({' * '.join([*factors, str(rest)])})", True) if factors else Dim.constant(size)

    def is_identity(self, formula: str, dim: Dim) -> bool:
        """Whether the two agree for small, real and huge sizes. If so, that they agree is guarded."""
        condition = f"{formula} == {dim.formula}"
        trials = [self.real, *({**self.real, **dict.fromkeys(self.primes, size)} for size in (1, 2, 1 << 20))]
        try:
            return all(eval(condition, dict(FORMULA_NAMES), x) for x in trials) and self.guards.require(condition)
        except (ValueError, ArithmeticError):
            return False

    def branch(self, left: Dim, comparison: str, right: Dim) -> bool:
        """A comparison in the model's code. A pattern is one formula for all batches, so it may only match shapes."""
        matches_shapes = comparison in ("==", "!=") and not (left.is_constant or right.is_constant)
        if not (self.allows_branches or matches_shapes):
            raise Abort(DEPENDS_ON_SHAPE)
        return self.decide(left, comparison, right)

    def decide(self, left: Dim, comparison: str, right: Dim) -> bool:
        """The outcome of a comparison on the real sizes, which is guarded from now on."""
        if left.formula is None or right.formula is None:
            raise UnknownSize
        condition = f"{left.formula} {comparison} {right.formula}"
        try:
            outcome = bool(eval(condition, dict(FORMULA_NAMES), self.real))
        except ValueError:
            raise UnknownSize from None
        self.compared.add(condition)
        if left.formula != right.formula:
            self.guards.require(condition, outcome)
        return outcome


class Size(torch.SymInt):
    """A size that varies. Torch accepts it as an integer but Python does not, so every use of its value is seen."""

    def __init__(self, symbols: Symbols, dim: Dim, step: Node | None, path: Path | None = None) -> None:
        self.symbols, self.dim = symbols, dim
        self.path = path  # the path from the layer, if the number is an attribute
        self.step = step  # how the layer's own forward computes it

    def _refuse(self, *_: object) -> NoReturn:
        raise Abort("it loops over the batch's size or length, or computes with it in Python")

    __hash__ = __round__ = __trunc__ = __floor__ = __ceil__ = __abs__ = _refuse
    __repr__ = __str__ = __format__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # torch looks for `__torch_function__` on every argument.
            raise AttributeError(name)
        self._refuse()

    def _pinned(self) -> int:
        """The plain number, allowed only if the stand-in's equals the real one, as a count of blocks can."""
        if self.dim.is_product or not self.symbols.branch(self.dim, "==", Dim.constant(self.dim.size)):
            self._refuse()
        return self.dim.size

    def __int__(self) -> int:
        return int(self._pinned())

    __index__ = __int__

    def __float__(self) -> float:
        return float(self._pinned())

    def __bool__(self) -> bool:
        return self.symbols.branch(self.dim, "!=", Dim.constant(0))

    def __neg__(self) -> Size:
        return self * -1  # type: ignore[return-value]


def unless_index(value: Any) -> Any:
    """A layer's index becomes a guarded number as soon as anything is computed with it."""
    return int(value) if type(value) is Size and value.path else value


def dim_of(number: Size | float) -> Dim:
    return number.dim if isinstance(number, Size) else Dim.constant(number)  # type: ignore[arg-type]


def _arithmetic(name: str, is_reflected: bool) -> Callable[[Size, object], object]:
    function = getattr(operator, name)

    def method(self: Size, other: object) -> object:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        symbols, operands = self.symbols, (other, self) if is_reflected else (self, other)
        if any(isinstance(x, Size) and x.path for x in operands):
            return function(*map(unless_index, operands))
        left, right = map(dim_of, operands)
        size = function(left.size, right.size)
        are_products = all(x.is_product and not (x.is_constant and symbols.varies(x.size)) for x in (left, right))
        is_exact = name == "mul" or (name == "floordiv" and left.size % right.size == 0)
        is_unchanged = name in ("add", "sub") and right == Dim.constant(0)
        if are_products and size > 0 and (is_exact or is_unchanged):
            dim = symbols.product(size)
        else:
            dim = Dim.computed(size, f"{{}} {_ARITHMETIC[name]} {{}}", left, right)
        return size if dim.is_constant else Size(symbols, dim, symbols.add_step(function, operands))

    return method


def _comparison(sign: str) -> Callable[[Size, object], object]:
    def method(self: Size, other: object) -> object:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        return self.symbols.branch(self.dim, sign, dim_of(other))

    return method


for _name in _ARITHMETIC:
    setattr(Size, f"__{_name}__", _arithmetic(_name, False))
    setattr(Size, f"__r{_name}__", _arithmetic(_name, True))
for _name, _sign in _COMPARISONS.items():
    setattr(Size, f"__{_name}__", _comparison(_sign))
