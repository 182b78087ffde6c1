"""What a plan may know of a module's children, in order to compute one without calling it."""

from __future__ import annotations

from torch import Tensor, nn

from liger_autopatch.core import _torch, recompute
from .dispatcher import SYMBOLS, Symbol
from .plans import Replacement
from .scope import Args, running


def symbol_of(module: nn.Module | None) -> Symbol | None:
    """The symbol that is the module's whole `forward`, with no decorator or other patch around it."""
    return SYMBOLS.get(getattr(type(module), "forward", None))


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run its class's `forward`."""
    return recompute.decide(id(module), _torch.is_unhooked(module))


def _working_replacement(symbol: Symbol, args: Args) -> Replacement | None:
    if symbol.is_method and not _torch.is_unhooked(args[0]):
        return None
    route = symbol.choose(symbol.with_defaults(args), {}, running.scope.kernels)
    plan = route and route.replacement
    return plan if plan and plan.health.failure is None else None


def replacement_for(symbol: Symbol, args: Args) -> Replacement | None:
    """The plan by which a caller may compute this call itself."""
    settled, callee = running.scope.settled, (symbol, id(args[0] if symbol.is_method else None))
    if settled is None or callee not in settled.callees:
        return recompute.decide_by((replacement_for, symbol), _working_replacement, symbol, args)
    if callee not in settled.replacements:
        settled.replacements[callee] = _working_replacement(symbol, args)
    return settled.replacements[callee]


def plan_of_child(child: nn.Module, x: Tensor) -> Replacement | None:
    symbol = symbol_of(child)
    return None if symbol is None else replacement_for(symbol, (child, x))
