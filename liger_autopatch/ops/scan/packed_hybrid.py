"""Makes a hybrid model's attention honour the same document boundaries as its scans.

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
from liger_autopatch.core.tracing.fallbacks import choosers_in, chosen_package, fallback_of
from liger_autopatch.integrations import masks
from .calls import boundaries_obeyed, document_ids
from .formulas import FORMULAS

# This holds the keyword by which the enclosing model tells its scans where documents end, and the keyword's value.
_BOUNDARIES = ScopeVar[tuple[str, Tensor] | None](None)


class _ForScans(OwnPlan, Wrapper):
    kernels = tuple(dict.fromkeys(formula.kernel for formula in FORMULAS))
    kernel, replaces, helps_decoding = kernels[0], False, False

    def is_selected(self, kernels: object) -> bool:
        return True


def _choosers_of(patched: PatchedFunction) -> list[types.FunctionType]:
    """The choosers that we replace. An installed package is left alone, and so is that model's attention."""
    choosers = choosers_in(inspect.unwrap(patched.stock).__globals__)
    return [chooser for chooser in choosers if not chosen_package(chooser)]


class BoundariesPattern(_ForScans):
    """Wraps the model's forward, and records the boundaries that it is given."""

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
    """Wraps transformers' mask builders, and confines the mask to the recorded documents."""

    def nominates(self, function: types.FunctionType) -> bool:
        return masks.is_builder(function) or masks.backend_of(function) == "flex"

    def finder(self, patched: PatchedFunction) -> _PackedMask:
        return _PackedMask(patched)


class _PackedMask(_ForScans):
    def __init__(self, patched: PatchedFunction) -> None:
        super().__init__()
        self.build, self.names = patched.stock, patched.names

    def find(self, args: Args, kwargs: Kwargs) -> Wrapper | None:
        return None if _BOUNDARIES.get() is None else self

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        named, (name, given) = dict(zip(self.names, args, strict=True), **kwargs), _BOUNDARIES.get()  # type: ignore[misc]
        _BOUNDARIES.set(None)  # One builder calls another, and the boundaries must be applied only once.
        rows, length = named["batch_size"], masks.query_count(named)
        documents = document_ids(name, given.to(masks.device_of(named)), rows, length)
        if documents.shape == (rows, length):  # Otherwise the scan reports the error.
            numbers = F.pad((documents[:, 1:] != documents[:, :-1]).cumsum(1), (1, 0))
            named = masks.within_documents(self.build, named, numbers)
        return proceed(tuple(named.pop(name) for name in self.names), named)
