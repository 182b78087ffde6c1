"""Sizes that vary with the batch. Stand-ins have a small prime in place of each, which identifies it in any shape."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NoReturn

import torch

from ..graph import Node
from ..sizes import Abort
from .checks import Checks

_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/", "pow": "**"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
AddStep = Callable[[Callable[..., object], tuple[object, ...]], Node | None]


class Symbols:
    """The sizes of one call, each under the name of the guards' variable that holds it."""

    def __init__(self, checks: Checks, widths: set[int], add_step: AddStep) -> None:
        self.checks, self.add_step = checks, add_step
        self.real: dict[str, int] = {}
        self.primes: dict[str, int] = {}
        self.compared: set[str] = set()  # the formulas that a branch depended on
        self._unused = [prime for prime in _PRIMES if all(width % prime for width in widths if width)]

    def declare(self, expression: str, real: int) -> str:
        if not self._unused:
            raise Abort("its arguments have too many different sizes")
        name = self.checks.bind(expression)
        self.real[name], self.primes[name] = real, self._unused.pop(0)
        return name

    def varies(self, size: int) -> bool:
        return size > 0 and any(size % prime == 0 for prime in self.primes.values())

    def formula(self, size: int) -> str:
        """A stand-in's size as a product of the call's sizes and a constant."""
        factors = []
        for name, prime in self.primes.items():
            while size % prime == 0:
                size //= prime
                factors.append(name)
        return f"({' * '.join(factors if size == 1 else [*factors, str(size)])})"

    def decide(self, left: str | None, comparison: str, right: str | None) -> bool:
        """The outcome of a comparison on the real sizes, which is guarded from now on."""
        if left is None or right is None:
            raise Abort("it branches on a size that cannot be worked out from its arguments' sizes")
        condition = f"{left} {comparison} {right}"
        self.compared.add(condition)
        return self.checks.require(condition, bool(eval(condition, {"inf": float("inf")}, self.real)))


class Size(torch.SymInt):
    """Torch takes it for an integer, but Python does not, so no use of its value goes unseen."""

    def __init__(
        self, symbols: Symbols, value: float, formula: str | None, is_product: bool, step: Node | None
    ) -> None:
        self.symbols, self.value = symbols, value  # the value among the stand-ins
        self.formula = formula  # None if it is not known
        self.is_product = is_product  # of the call's sizes and a constant, so `Symbols.formula` holds for it
        self.step = step  # how the layer's own forward computes it

    def _refuse(self, *_: object) -> NoReturn:
        raise Abort("it loops over the batch's size or length, or computes with it in Python")

    __index__ = __int__ = __float__ = __hash__ = __round__ = __trunc__ = __floor__ = __ceil__ = _refuse
    __repr__ = __str__ = __format__ = __abs__ = __getattr__ = _refuse

    def __bool__(self) -> bool:
        return self.symbols.decide(self.formula, "!=", "0")

    def __neg__(self) -> Size:
        return self * -1


def _formula(value: object) -> str | None:
    return value.formula if isinstance(value, Size) else f"({value!r})"


def _arithmetic(name: str, is_reflected: bool) -> Callable[[Size, object], object]:
    function = getattr(operator, name)

    def method(self: Size, other: object) -> object:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        left, right = (operand.value if isinstance(operand, Size) else operand for operand in operands)
        formulas = [_formula(operand) for operand in operands]
        formula = None if None in formulas else f"({formulas[0]} {_ARITHMETIC[name]} {formulas[1]})"
        if isinstance(other, Size):
            are_products = self.is_product and other.is_product
        else:
            are_products = self.is_product and isinstance(other, int) and not self.symbols.varies(other)
        is_exact = name == "mul" or (name == "floordiv" and left % right == 0)
        is_unchanged = name in ("add", "sub") and type(other) is int and not other and not is_reflected
        is_product = are_products and (is_exact or is_unchanged)
        return Size(self.symbols, function(left, right), formula, is_product, self.symbols.add_step(function, operands))

    return method


def _comparison(sign: str) -> Callable[[Size, object], object]:
    def method(self: Size, other: object) -> object:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        return self.symbols.decide(self.formula, sign, _formula(other))

    return method


for _name in _ARITHMETIC:
    setattr(Size, f"__{_name}__", _arithmetic(_name, False))
    setattr(Size, f"__r{_name}__", _arithmetic(_name, True))
for _name, _sign in _COMPARISONS.items():
    setattr(Size, f"__{_name}__", _comparison(_sign))
