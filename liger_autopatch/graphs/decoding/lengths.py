"""Hides a generation's length from a model's code while that code is captured, and builds its masks in its place.

The length shows in two arguments: the padding mask and the cache. Code that reads neither does the same for every
token. Only transformers' mask builders may read them, since one token's mask is known to be a slice of the padding.
"""

from __future__ import annotations

import functools
import math
import sys
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from liger_autopatch.batch.terms import Reach, factors
from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, ScopeVar, running
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.selection import NOTHING
from liger_autopatch.integrations import masks
from liger_autopatch.integrations.caches import Cache

HIDDEN_LENGTH = ScopeVar["HiddenLength | None"](None)
_UNKNOWN_MASK = "its mask is more than the padding of the tokens in its cache"
_WITHOUT_LENGTH = (Tensor.ndim.__get__, Tensor.dim)  # type: ignore[attr-defined]
_FOR_BUILDERS = (Tensor.shape.__get__, Tensor.to)  # type: ignore[attr-defined]


class BuiltMask(NamedTuple):
    """What one call of a mask builder gave."""

    stock: Tensor | None  # It is None if stock needs no mask, which holds only while no row has padding.
    most_keys: float  # With more keys than this, the mask would hide some that are not padding.


def mask_for(padding: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """One token's mask over the last `keys` columns of a boolean padding mask."""
    visible = padding[:, None, None, -keys:]
    return visible if dtype is torch.bool else torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)


def _is_building_a_mask() -> bool:
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("transformers.", __name__)):
        if frame.f_globals["__name__"] == masks.MODULE and frame.f_code.co_name.startswith("create_"):
            return True
        frame = frame.f_back
    return False


def _hidden_length() -> HiddenLength:
    hidden = HIDDEN_LENGTH.get()
    assert hidden is not None
    return hidden


class _HiddenMask(Tensor):
    @classmethod
    def __torch_function__(cls, func: Callable, _: object, args: Sequence = (), kwargs: Kwargs | None = None) -> object:
        with _torch.disable_torch_function():
            if func is Tensor.view and args[0].ndim == 2 and args[1:] == (len(args[0]), -1):
                return args[0]
            if func in _WITHOUT_LENGTH or (func in _FOR_BUILDERS and _is_building_a_mask()):
                result = func(*args, **kwargs or {})
                if result is args[0] or not isinstance(result, Tensor):
                    return result
        _hidden_length().refuse("mask")


@functools.cache
def _hidden_class(kind: type) -> type:
    def read(cache: object, name: str) -> object:
        if name != "__class__":
            if not _is_building_a_mask():
                _hidden_length().refuse("cache")
            _hidden_length().needs_mask = True
        return object.__getattribute__(cache, name)

    def write(*_: object) -> None:
        _hidden_length().refuse("cache")

    return type(kind.__name__, (kind,), {"__getattribute__": read, "__setattr__": write})


class HiddenLength:
    """Stand-ins for one call's padding mask and cache, on which the model's code may run several times."""

    def __init__(self, padding: Tensor, cache: Cache) -> None:
        """`padding` is boolean, and all true for a call that has no mask."""
        self._padding, self.mask = padding, padding.as_subclass(_HiddenMask)
        self.cache: Cache = object.__new__(_hidden_class(cache.__class__))
        object.__setattr__(self.cache, "__dict__", dict(vars(cache)))
        self.built: list[BuiltMask] = []
        self.needs_mask = False  # A mask builder has read the cache.
        self._stand_ins: list[Tensor | None] = []
        self._calls = 0
        self._refusal: str | None = None

    def refuse(self, what: str) -> NoReturn:
        self._refusal = f"its own code reads its {what}, and so may depend on the length"
        raise Declined(self._refusal)

    def run(self, work: Callable[[], object]) -> object:
        """Raises Declined if `work` has read the length, even if the model's code has caught that error."""
        self._calls = 0
        HIDDEN_LENGTH.set(self)
        result = work()
        if self._refusal is not None or (self.needs_mask and not self.built):
            raise Declined(self._refusal or _UNKNOWN_MASK)
        return result

    def answer(self, build: masks.Build, named: masks.Named) -> Tensor | None:
        """Stock builds each mask in the first run, which is not captured. Every run gets a stand-in for it."""
        if self._calls == len(self.built):
            self.built.append(built := self._build(build, named))
            self._stand_ins.append(None if built.stock is None else built.stock.as_subclass(_HiddenMask))
        self._calls += 1
        return self._stand_ins[self._calls - 1]

    def _build(self, build: masks.Build, named: masks.Named) -> BuiltMask:
        given, padded = named["attention_mask"], {**named, "attention_mask": self._padding}
        if (given is not None and given is not self.mask) or masks.padding_as_mask(padded) is None:
            raise Declined(_UNKNOWN_MASK)
        term = masks.request_for(build, padded).term
        assert term is not None
        windows = [x.before + 1 for x in factors(term) if isinstance(x, Reach) and x.before is not None]
        stock = build(**named if given is None else padded)
        dense = stock[:, None, None] if stock is not None and stock.ndim == 2 else stock  # Flash attention's is 2D.
        if dense is not None and not torch.equal(dense, mask_for(self._padding, dense.shape[-1], dense.dtype)):
            raise Declined(_UNKNOWN_MASK)
        return BuiltMask(stock, min(windows, default=math.inf))

    def revealed(self, value: object) -> object:
        """Stock's mask in place of its stand-in. Other values are returned as they are."""
        pairs = zip(self._stand_ins, self.built, strict=True)
        return next((built.stock for stand_in, built in pairs if stand_in is value), value)


class _MaskAnswer(Wrapper):
    kernel = "decode"

    def __init__(self, patched: PatchedFunction, pattern: Pattern) -> None:
        self.patched, self.pattern = patched, pattern

    def find(self, args: Args, kwargs: Kwargs) -> _MaskAnswer | None:
        return None if HIDDEN_LENGTH.get() is None else self

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        hidden, named = _hidden_length(), dict(zip(self.patched.names, args, strict=True), **kwargs)
        running.scope.kernels = NOTHING  # One builder calls another, which must stay stock.
        return hidden.answer(self.patched.stock, named)


class HiddenMaskPattern(Pattern):
    kernels = ("decode",)
    replaces = helps_decoding = False

    def nominates(self, function: types.FunctionType) -> bool:
        return masks.is_builder(function) or masks.is_flash_builder(function)

    def finder(self, patched: PatchedFunction) -> _MaskAnswer:
        return _MaskAnswer(patched, self)
