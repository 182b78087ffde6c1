"""A hybrid model that is given its documents' boundaries. Its attention must keep to those that its scans keep to.

transformers finds attention's documents by `position_ids` alone, and only when there is no cache and no padding mask.
"""

from __future__ import annotations

import inspect
import types

import torch.nn.functional as F
from torch import Tensor, nn

from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import OwnPlan, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, ScopeVar
from liger_autopatch.core.tracing.fallbacks import RUNNING_LENGTHS, choosers_in, chosen_package, fallback_of
from liger_autopatch.integrations import masks
from .calls import boundaries_obeyed
from .documents import from_starts
from .formulas import FORMULAS

# The keyword by which an enclosing model tells its scans where documents end, and its value.
_BOUNDARIES = ScopeVar[tuple[str, Tensor] | None](None)


class _ForScans(OwnPlan, Wrapper):
    kernels = tuple(dict.fromkeys(formula.kernel for formula in FORMULAS))
    kernel, replaces, helps_decoding = kernels[0], False, False

    def is_selected(self, kernels: object) -> bool:
        return True


def _choosers_of(patched: PatchedFunction) -> list[types.FunctionType]:
    """Those that we stand in for. An installed package is left alone, and so is the attention beside it."""
    return [
        chooser for chooser in choosers_in(inspect.unwrap(patched.stock).__globals__) if not chosen_package(chooser)
    ]


class BoundariesPattern(_ForScans):
    """At the model, which is given the boundaries."""

    def __init__(self, names: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.names = names

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return patched.site.is_model and bool(_choosers_of(patched))

    def finder(self, patched: PatchedFunction) -> BoundariesPattern:
        return BoundariesPattern(boundaries_obeyed(fallback_of(_choosers_of(patched)[0])))  # type: ignore[arg-type]

    def find(self, args: Args, kwargs: Kwargs) -> Wrapper | None:
        return self if any(kwargs.get(name) is not None for name in self.names) else None

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        _BOUNDARIES.set(next((name, kwargs[name]) for name in self.names if kwargs.get(name) is not None))
        return proceed(args, kwargs)


class PackedMaskPattern(_ForScans):
    """At transformers' mask builders."""

    def nominates(self, function: types.FunctionType) -> bool:
        return masks.is_builder(function) or masks.backend_of(function) == "flex"

    def finder(self, patched: PatchedFunction) -> _PackedMask:
        return _PackedMask(patched)


class _PackedMask(_ForScans):
    def __init__(self, patched: PatchedFunction) -> None:
        super().__init__()
        self.build, self.names = patched.stock, patched.stock.__code__.co_varnames[: patched.arity]

    def find(self, args: Args, kwargs: Kwargs) -> Wrapper | None:
        return None if _BOUNDARIES.get() is None else self

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        named, (name, given) = dict(zip(self.names, args, strict=True), **kwargs), _BOUNDARIES.get()  # type: ignore[misc]
        _BOUNDARIES.set(None)  # One builder calls another.
        rows, length, given = named["batch_size"], masks.query_count(named), given.to(masks.device_of(named))
        documents: Tensor = from_starts(given, rows, length) if name in RUNNING_LENGTHS else given
        if documents.shape == (rows, length):  # If not, the scan says what is wrong.
            numbers = F.pad((documents[:, 1:] != documents[:, :-1]).cumsum(1), (1, 0))
            named = masks.within_documents(self.build, named, numbers)
        return proceed(tuple(named.pop(name) for name in self.names), named)
