"""Makes a hybrid model's attention honour the same document boundaries as its scans.

transformers finds attention's documents by `position_ids` alone, and only when there is no cache and no padding mask.
Flash attention takes no mask of documents, so it is given their `cu_seq_lens_*` instead.
"""

from __future__ import annotations

import inspect
import types

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import OwnPlan, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, ScopeVar
from liger_autopatch.core.tracing.fallbacks import RUNNING_LENGTHS, choosers_in, chosen_package, fallback_of
from liger_autopatch.integrations import flash, masks
from liger_autopatch.integrations.bodies import CACHE_NAMES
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


def _for_flash(name: str, given: Tensor, named: Kwargs) -> Kwargs:
    """The keywords that the call lacks for flash attention to keep to the boundaries. This may wait for the GPU."""
    mask, caches = named.get("attention_mask"), [x for x in map(named.get, CACHE_NAMES) if x is not None]
    if (isinstance(mask, Tensor) and not mask.all()) or any(cache.get_seq_length() for cache in caches):
        problem = f"flash attention ignores {name} beside padding or cached tokens, so packed documents see each other"
        reporting.warn_once("packed flash", f'{problem}; pack without padding, or use attn_implementation="sdpa"')
        return {}
    if all(named.get(keyword) is not None for keyword in flash.BOUNDARIES):
        return {}
    if name not in RUNNING_LENGTHS:
        is_first = F.pad(given[..., 1:] != given[..., :-1], (1, 0), value=True)
        given = F.pad(is_first.flatten().nonzero()[:, 0], (0, 1), value=given.numel())
    starts, longest = given.to(torch.int32), int(given.diff().max())
    return dict(zip(flash.BOUNDARIES, (starts, starts, longest, longest), strict=True))


class BoundariesPattern(_ForScans):
    """Wraps the model's forward, and records the boundaries that it is given."""

    def __init__(self, names: tuple[str, ...] = (), parameters: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.names, self.parameters = names, parameters

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return patched.site.is_model and bool(_choosers_of(patched))

    def finder(self, patched: PatchedFunction) -> BoundariesPattern:
        names = boundaries_obeyed(fallback_of(_choosers_of(patched)[0]))  # type: ignore[arg-type]
        return BoundariesPattern(names, patched.names)

    def find(self, args: Args, kwargs: Kwargs) -> Wrapper | None:
        return self if any(kwargs.get(name) is not None for name in self.names) else None

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        name = next(name for name in self.names if kwargs.get(name) is not None)
        _BOUNDARIES.set((name, kwargs[name]))
        named = dict(zip(self.parameters, args, strict=False), **kwargs)
        # A vision tower in the same file takes no cache, and finds its own boundaries.
        if not set(CACHE_NAMES).isdisjoint(self.parameters) and flash.is_chosen(flash.implementation_of(args[0])):
            kwargs = kwargs | _for_flash(name, kwargs[name], named)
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
