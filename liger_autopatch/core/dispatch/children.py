"""What a plan may know of a module's children, in order to compute one without calling it."""

from __future__ import annotations

from torch import Tensor, nn

from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.tracing.wrappers import is_only_wrapped
from .dispatcher import DISPATCHERS
from .patched import PATCHED, PatchedFunction
from .plans import Replacement
from .scope import Args, running


def patched_forward(module: nn.Module | None) -> PatchedFunction | None:
    """The module's `forward`, if it is a patched function with no decorator or other patch around it."""
    return PATCHED.get(getattr(type(module), "forward", None))


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run its class's `forward`."""
    return recompute.decide(id(module), _torch.is_unhooked(module))


def _working_replacement(patched: PatchedFunction, args: Args) -> Replacement | None:
    if patched.is_method and not (_torch.is_unhooked(args[0]) or is_only_wrapped(args[0], args[1:])):
        return None
    route = DISPATCHERS[patched].choose(patched.with_defaults(args), {}, running.scope.kernels)
    plan = route and route.replacement
    return plan if plan and plan.health.failure is None else None


def replacement_for(patched: PatchedFunction, args: Args) -> Replacement | None:
    """The plan by which a caller may compute this call itself."""
    callee = patched, id(args[0] if patched.is_method else None)
    return running.scope.decide((replacement_for, patched), callee, _working_replacement, patched, args)


def plan_of_child(child: nn.Module, x: Tensor) -> Replacement | None:
    patched = patched_forward(child)
    return None if patched is None else replacement_for(patched, (child, x))
