"""A function or a `forward` whose code has been replaced by a call of its dispatcher."""

from __future__ import annotations

import types

from liger_autopatch.core.selection import Site
from .health import Health, health_of

PATCHED: dict[object, PatchedFunction] = {}  # by the function object that the model holds


class PatchedFunction:
    def __init__(
        self, module: str, name: str, function: types.FunctionType, stock: types.FunctionType, is_method: bool
    ) -> None:
        """`function` is the object that the model calls, and `stock` is a copy that keeps the original code."""
        self.module, self.name, self.function, self.stock, self.is_method = module, name, function, stock, is_method
        self.arity = function.__code__.co_argcount
        self.names = stock.__code__.co_varnames[: self.arity]  # those of its positional parameters
        self.site = Site(module.rpartition(".")[0], is_torch=module.startswith("torch."))

    def health(self, kernel: str) -> Health:
        return health_of(self.module, self.name, kernel)

    def with_defaults(self, args: tuple) -> tuple:
        """The arguments as the dispatcher would get them."""
        missing = self.arity - len(args)
        return args + (self.function.__defaults__ or ())[-missing:] if missing > 0 else args
