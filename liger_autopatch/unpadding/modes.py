"""The modes that a twin runs in. One makes it quick and repeatable; one finds what a short probe cannot show."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..dispatch.scope import Args, Kwargs
from ..kernels.runtime import Declined
from ..tracing.graph import flatten
from . import mixers
from .flat import look_up_places
from .twin import Twin

_DROPOUTS = frozenset({"dropout", "dropout_", "dropout1d", "dropout2d", "alpha_dropout"})
_CONSTANT_DRAWS = {
    "rand": 0.999,
    "rand_like": 0.999,
    "uniform_": 1.0,
    "randn": 0.0,
    "randn_like": 0.0,
    "normal_": 0.0,
    "exponential_": 1.0,
}
_PRODUCTS = frozenset({"addmm", "bmm", "matmul", "__matmul__"})
_ALONG_THE_ROW = frozenset({"cumsum", "topk", "sort", "argsort"})
_STATISTICS = frozenset("sum nansum mean nanmean var std var_mean std_mean norm logsumexp amax amin max min".split())
_DRAWS = frozenset({*_CONSTANT_DRAWS, "bernoulli", "bernoulli_"})
_INDEXING = frozenset("__getitem__ __setitem__ embedding index_select gather index_add index_add_ scatter_".split())
_MASK_CODE = ("transformers.masking_utils", "liger_autopatch.batch.", "liger_autopatch.compat.mask", mixers.__name__)


class Repeatable(TorchFunctionMode):
    """Draws no random numbers, multiplies by stand-ins cheaply, and lets nothing reach another rank."""

    def __init__(self, twin: Twin) -> None:
        super().__init__()
        self.twin = twin

    def __torch_function__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        name, kwargs, twin = getattr(func, "__name__", ""), kwargs or {}, self.twin
        if name in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is F.scaled_dot_product_attention:
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, kwargs | {"dropout_p": 0.0})
        elif func is F.linear and len(args) > 1 and twin.is_stand_in(args[1]):
            return twin.product(args[0], args[1], args[1].shape[0])
        elif name in _PRODUCTS and args[1:] and twin.is_stand_in(args[-1]):
            *_, x, weight = args
            if weight.shape[:-2] in ((), x.shape[:-2]):
                return twin.product(x, weight, weight.shape[-1])
        result = func(*args, **kwargs)
        return result.fill_(_CONSTANT_DRAWS[name]) if name in _CONSTANT_DRAWS else result


def _is_in_mask_code() -> bool:
    """Or in other code that knows of the documents."""
    frame = sys._getframe(2)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_MASK_CODE) or frame.f_code is look_up_places.__code__:
            return True
        frame = frame.f_back  # type: ignore[assignment]
    return False


class _Length(int):
    """The flat row's length, which tells what it is compared with."""

    note: Callable[[int], None]

    def __add__(self, other: int) -> int:
        return self if type(other) is int and other == 0 else int(self) + other  # the length of an empty cache

    __radd__ = __add__


def _comparison(compare: Callable[[int, int], bool]) -> Callable[[_Length, int], bool]:
    def method(length: _Length, other: int) -> bool:
        if isinstance(other, (int, float)) and other > int(length) and not _is_in_mask_code():
            length.note(int(other) - 1)
        return compare(int(length), other)

    return method


for _name in ("lt", "le", "gt", "ge"):
    setattr(_Length, f"__{_name}__", _comparison(getattr(operator, _name)))


class LengthTracer(Repeatable):
    """Finds what depends on the length of the flat row, and so may go wrong only when that is long.

    Examples are a temperature that rises every 8,192 places, an expert's capacity and a table that is cut to length.
    """

    def __init__(self, twin: Twin, tokens: int) -> None:
        super().__init__(twin)
        self.most_tokens, self.reads_last_position = float("inf"), False
        self._length = _Length(tokens)
        self._length.note = self._limit
        self._tokens = tokens
        self._derived: dict[int, tuple[Tensor, str]] = {}  # tensors that depend on places in the row, and how

    def _limit(self, tokens: int) -> None:
        self.most_tokens = min(self.most_tokens, tokens)

    def require_independent(self, x: object) -> None:
        if id(x) in self._derived:
            raise Declined(f"it depends on a token's place in the whole row, through {self._derived[id(x)][1]}")

    def _is_along_the_row(self, name: str, args: Args, kwargs: Kwargs) -> bool:
        at = 2 if name == "topk" else 1
        dim = args[at] if len(args) > at else kwargs.get("dim", -1)
        return bool(args) and type(dim) is int and args[0].ndim > 0 and args[0].shape[dim] == self._tokens

    def _cause(self, name: str, args: Args, kwargs: Kwargs, result: object) -> str | None:
        if name == "arange" and isinstance(result, Tensor) and result.numel() == self._tokens:
            return name
        if name in _ALONG_THE_ROW and self._is_along_the_row(name, args, kwargs):
            return name
        if not self._derived or name.startswith("new_") or name.endswith("_like"):
            return None
        derived = [x for x in flatten([args, list(kwargs.values())]) if id(x) in self._derived]
        if name in _INDEXING:  # if each token has an index of its own, a wrong one shows at any length
            derived = [x for x in derived if x.dtype != torch.int64 or len(x.unique()) < self._tokens]
        return self._derived[id(derived[0])][1] if derived else None

    def _require_each_token_apart(self, name: str, args: Args, result: object) -> None:
        """These change no token's value in a twin, yet differ on one row."""
        first = next(flatten(result), None)
        if name in _DRAWS and isinstance(first, Tensor) and first.ndim:
            raise Declined("it draws random numbers other than dropout's, as noisy routing and stochastic depth do")
        if not isinstance(first, Tensor) or self._tokens in first.shape or _is_in_mask_code():
            return
        if name in _STATISTICS and args and args[0].is_floating_point() and self._tokens in args[0].shape:
            raise Declined(
                "it takes a statistic of all its tokens, as for a balancing loss, and that counts the padding"
            )

    def _note_cut(self, table: Tensor, index: object, result: Tensor) -> None:
        cuts = [part for part in flatten(index) if isinstance(part, slice) and isinstance(part.stop, int)]
        if any(cut.stop == self._tokens for cut in cuts) and not _is_in_mask_code():
            for whole, part in zip(reversed(table.shape), reversed(result.shape), strict=False):
                if whole > part == self._tokens:
                    self._limit(whole)

    def __torch_function__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, torch.Size):
            return torch.Size([self._length if size == self._tokens else size for size in result])
        if name in ("size", "__len__"):
            return self._length if result == self._tokens else result
        if name in _STATISTICS or name in _DRAWS:
            self._require_each_token_apart(name, args, result)
        if name == "__getitem__":
            self._note_cut(args[0], args[1], result)
        elif name in ("max", "amax") and args and not args[0].is_floating_point() and self._tokens in args[0].shape:
            self.reads_last_position = self.reads_last_position or not _is_in_mask_code()
        if (cause := self._cause(name, args, kwargs, result)) is not None and not _is_in_mask_code():
            made = args[:1] if name == "__setitem__" else flatten(result)
            self._derived.update({id(x): (x, cause) for x in made if isinstance(x, Tensor)})
        return result
