"""Moves a padded batch's tokens into flat rows and back, with gradients."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import SECOND_BACKWARD
from .layout import Band, Documents, FlatRows, KeyRanges
from .terms import Reach, Span


class Padding:
    """The `needed` positions are the real tokens and any padding that the loss reads. The others are `skipped`.

    Both are indices into the flattened batch.
    """

    def __init__(self, real: Tensor, needed: Tensor, device: torch.device) -> None:
        """The masks are (rows, length), boolean and on the CPU. Nothing here waits for the GPU."""
        self.rows, self.length = real.shape
        self.real_on_cpu, self.needed_on_cpu = real, needed
        # NumPy takes a fraction of torch's time for such small arrays, and the GPU is idle meanwhile.
        is_real, is_needed = real.numpy(), needed.numpy()
        lengths, first_real = is_needed.sum(1), is_real.argmax(1)
        places = np.flatnonzero(is_needed)
        # A row's real tokens are adjacent, so one shift takes all its keys from their columns to the flat row.
        shifts = places.searchsorted(np.arange(self.rows) * self.length + first_real) - first_real
        starts = np.append(0, lengths[lengths > 0].cumsum())
        parts = (
            places,
            np.flatnonzero(~is_needed),
            shifts.repeat(lengths),
            starts,
            first_real,
            first_real + is_real.sum(1),
        )
        uploaded = torch.from_numpy(np.concatenate(parts)).to(device, non_blocking=True)
        self.needed, self.skipped, self._shifts, self._starts, first, end = uploaded.split([*map(len, parts)])
        self.real_span = Span(first[:, None], end[:, None])
        self.real = real.to(device, non_blocking=True)

        self._longest = int(lengths.max())
        self._flat_ranges: dict[KeyRanges, KeyRanges] = {}
        self.needs_no_pad = np.array_equal(is_real, is_needed)
        # This holds if no skipped token precedes a needed one in its row.
        self.is_on_the_right = not (is_needed[:, 1:] > is_needed[:, :-1]).any()
        self.has_empty_rows = False  # It is set if a needed token sees no key under one of the batch's masks.
        # Where stock's attention gives such a token its whole row, one of these is set. Either the token's range in the
        # flat row becomes that row, or attention runs on the batch's own rows.
        self.widens_empty_rows = self.attends_in_rows = False
        self.empty_rows: set[object] = set()  # what the layers' attention has given such a token so far
        # Dropout on a flat row leaves stock's random numbers, so the rest of the model's attention may draw its own.
        self.redraws_with_bias = False  # This is for the layer that makes the bias, which keeps its padding.
        self.redraws_in_decoder = False  # It is set once such dropout has run in an encoder.
        # This maps the storage of each gradient that was made with zeros at the skipped positions to its state then.
        self.zero_gradients: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
        self.hook_tables: list[dict] = []  # the hooks that a gradient passes between two layers

    def is_known_to_be_zero(self, grad: Tensor) -> bool:
        """Whether `grad` was made here with zeros at the skipped positions, and its version shows no edit since."""
        return type(grad) is Tensor and self.zero_gradients.get(grad.untyped_storage()) == _state_of(grad)

    def note_ranges(self, ranges: KeyRanges, has_empty_rows: bool, sees_itself: bool) -> None:
        if has_empty_rows and not (self.needs_no_pad and sees_itself):
            self.has_empty_rows |= bool((ranges.first == ranges.end).flatten()[self.needed].any())

    @functools.cached_property
    def places(self) -> Tensor:
        """The needed tokens' indices, (1, tokens). All layers get this one object, so their graphs copy it in once."""
        return self.needed[None]

    @functools.cached_property
    def skipped_places(self) -> Tensor:
        """The skipped tokens' indices, (1, tokens). A view could be unaligned, and so need another compilation."""
        return self.skipped[None].clone()

    @property
    def has_flat_ranges(self) -> bool:
        return bool(self._flat_ranges)

    def flat_ranges(self, ranges: KeyRanges, reach: Reach | None) -> KeyRanges:
        if ranges not in self._flat_ranges:
            first, end = self._shifted(ranges, len(self.needed))
            band = Band(Documents(self._starts.int(), self._longest), *reach) if reach and self.needs_no_pad else None
            self._flat_ranges[ranges] = KeyRanges(first, end, len(self.needed), band)
        return self._flat_ranges[ranges]

    def with_rows(self, flat: KeyRanges) -> KeyRanges:
        """Flat ranges for attention with a bias. Each row's needed tokens must be adjacent."""
        if flat not in self._flat_ranges:
            ends = self._starts[
                torch.searchsorted(self._starts, torch.arange(flat.keys, device=self._starts.device), right=True)
            ]
            rows = FlatRows(*(x[None].to(flat.first.device, torch.int32) for x in (self._shifts, ends)))
            self._flat_ranges[flat] = KeyRanges(flat.first, flat.end, flat.keys, rows=rows)
        return self._flat_ranges[flat]

    def _shifted(self, ranges: KeyRanges, keys: int) -> list[Tensor]:
        """Each bound gets memory of its own, because the kernels are compiled again for an unaligned address."""
        places, shifts = (x.to(ranges.first.device) for x in (self.needed, self._shifts))
        bounds = torch.stack((ranges.first, ranges.end)).flatten(1)[:, None, places]
        if self.widens_empty_rows:
            is_empty = bounds[0] >= bounds[1]
            bounds[0].masked_fill_(is_empty, 0)
            bounds[1].masked_fill_(is_empty, self.length)
        return [bound.int() for bound in (bounds + shifts).clamp_(0, keys)]

    def take(self, x: Tensor, dim: int = 1) -> Tensor:
        """The flat row of the needed tokens. `x` has its rows in dimension 0 and its tokens in `dim`."""
        return self.split(x, dim, with_skipped=False)[0]

    def split(self, x: Tensor, dim: int = 1, with_skipped: bool = True) -> list[Tensor]:
        """The flat row of the needed tokens, and perhaps that of the skipped ones."""
        x = x if dim == 1 else x.transpose(1, dim)
        x = x if len(x) == self.rows else x.expand(self.rows, *x.shape[1:])
        parts = _Split.apply(self, with_skipped, x) if x.requires_grad else self.gather(x, with_skipped)
        return [part if dim == 1 else part.transpose(1, dim) for part in parts]

    def fill(self, needed: Tensor, dim: int = 1) -> Tensor:
        """Undoes `take`, for code that ignores the skipped positions. They repeat a token, as zeros could make NaNs."""
        return self.merge(needed, None, dim)

    def merge(self, needed: Tensor, skipped: Tensor | None, dim: int = 1, drops_zeros: bool = False) -> Tensor:
        """Undoes `split`. With `drops_zeros`, a gradient of `skipped` that is all zeros becomes None."""
        if skipped is not None and skipped.dtype != needed.dtype:  # Under autocast, a KV cache widens the values.
            skipped = skipped.to(needed.dtype)
        merge = functools.partial(_Merge.apply, self, drops_zeros) if torch.is_grad_enabled() else self.spread
        if dim == 1:
            return merge(needed, skipped)
        return merge(needed.transpose(1, dim), None if skipped is None else skipped.transpose(1, dim)).transpose(1, dim)

    def gather(self, x: Tensor, with_skipped: bool) -> tuple[Tensor, ...]:
        return tuple(_gather(x, places) for places in (self.needed, self.skipped)[: 1 + with_skipped])

    def spread(self, needed: Tensor, skipped: Tensor | None) -> Tensor:
        """`merge` without autograd."""
        batch = needed.new_empty((self.rows, self.length, *needed.shape[2:]))
        if skipped is None:
            batch.copy_(needed[:, :1])
        else:
            _scatter(batch, self.skipped, skipped)
        _scatter(batch, self.needed, needed)
        return batch

    def collect(self, grad: Tensor) -> Tensor:
        """The gradient of `spread` for the needed tokens."""
        return _gather(grad, self.needed)


def _gather(x: Tensor, places: Tensor) -> Tensor:
    return x.reshape(1, -1, *x.shape[2:]).index_select(1, places.to(x.device))


def _scatter(batch: Tensor, places: Tensor, row: Tensor) -> None:
    flat = batch.view(1, -1, *batch.shape[2:])
    is_plain = not torch.is_grad_enabled() and type(row) is Tensor and _torch.has_storage(row) and row.is_contiguous()
    if is_plain and row.ndim > 2 and not row.storage_offset() and row.shape[-1] * row.itemsize % 16 == 0:
        flat, row = flat.view(torch.complex128), row.view(torch.complex128)  # Each GPU thread then moves 16 bytes.
    flat.index_copy_(1, places.to(batch.device), row)


def _state_of(x: Tensor) -> object:
    return x.shape, x.stride(), x.storage_offset(), x.dtype, _torch.version_of(x)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padding: Padding, with_skipped: bool, x: Tensor) -> tuple[Tensor, ...]:
        ctx.padding, ctx.shape = padding, x.shape
        ctx.set_materialize_grads(False)
        return padding.gather(x, with_skipped)

    @staticmethod
    def backward(ctx: Any, needed: Tensor | None, skipped: Tensor | None = None) -> tuple[Tensor | None, ...]:
        padding, like = _released(ctx), skipped if needed is None else needed
        if like is None:
            return None, None, None
        grad = like.new_zeros(ctx.shape)
        for places, row in ((padding.needed, needed), (padding.skipped, skipped)):
            if row is not None:
                _scatter(grad, places, row)
        if skipped is None and padding.hook_tables and _torch.has_storage(grad):
            padding.zero_gradients[grad.untyped_storage()] = _state_of(grad)
        return None, None, grad


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padding: Padding, drops_zeros: bool, needed: Tensor, skipped: Tensor | None) -> Tensor:
        ctx.padding, ctx.drops_zeros = padding, drops_zeros
        ctx.set_materialize_grads(False)
        return padding.spread(needed, skipped)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        padding, skipped = _released(ctx), None
        if grad is None:
            return None, None, None, None
        # Under `create_graph` a gradient of zero may still have a derivative. Batched gradients cannot be tested.
        may_drop = ctx.drops_zeros and not torch.is_grad_enabled() and _torch.has_storage(grad)
        if ctx.needs_input_grad[3] and not (may_drop and padding.is_known_to_be_zero(grad)):
            skipped = _gather(grad, padding.skipped)
            if may_drop and not skipped.any():  # This waits for the GPU, usually only in the last layer.
                skipped = None
        return None, None, padding.collect(grad), skipped


def _released(ctx: Any) -> Padding:
    """A node lives for as long as the script keeps its loss, and must not keep the batch's indices for that long."""
    padding = ctx.padding
    if padding is None:
        raise RuntimeError(SECOND_BACKWARD)
    if not _torch.is_graph_kept():
        ctx.padding = None
    return padding


def has_holes(real: Tensor) -> bool:
    """Whether some row has padding between two real tokens."""
    rows = real.numpy()
    return bool(((rows[:, 1:] > rows[:, :-1]).sum(1) + rows[:, 0] > 1).any())
