"""Where a padded batch's real tokens are, and how to move tensors between the batch and one flat row of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layout import Documents


class RealTokens(NamedTuple):
    """The real tokens of a (rows, length) batch, in which each row's are adjacent."""

    shape: tuple[int, int]
    places: Tensor  # (tokens,), int64: where they are in the rows laid end to end
    documents: Documents
    is_right_padded: bool  # every row begins with a real token

    @classmethod
    def of(cls, real: Tensor, device: torch.device) -> RealTokens:
        """`real` is a boolean mask on the CPU. This does not wait for the device."""
        lengths = real.sum(1)
        starts = torch.nn.functional.pad(lengths[lengths > 0].cumsum(0), (1, 0))
        index = real.flatten().nonzero()[:, 0].to(device, non_blocking=True)
        documents = Documents(starts.int().to(device, non_blocking=True), int(lengths.max()))
        return cls((real.shape[0], real.shape[1]), index, documents, bool(real[:, 0].all()))

    @property
    def total(self) -> int:
        return self.places.shape[0]

    def columns(self) -> Tensor:
        """(1, tokens): each token's place in its own row."""
        return (self.places % self.shape[1])[None]

    def gather(self, x: Tensor, dim: int = 0) -> Tensor:
        """(rows, length), at `dim` and the next, become (1, tokens)."""
        return x.flatten(dim, dim + 1).index_select(dim, self.places.to(x.device)).unsqueeze(dim)

    def scatter(self, x: Tensor, on_gradient: Callable[[Tensor], None] | None = None, as_rows: bool = False) -> Tensor:
        """(tokens, ...) becomes (rows, length, ...), or (rows * length, ...), with zeros at the skipped positions."""
        lead = (self.shape[0] * self.shape[1],) if as_rows else self.shape
        return _Scatter.apply(x, self.places.to(x.device), lead, on_gradient)


class _Scatter(torch.autograd.Function):
    """The result is no view, so `on_gradient` is called even if the script changes the result in place."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Tensor, lead: tuple[int, ...], on_gradient: Callable[[Tensor], None] | None
    ) -> Tensor:
        ctx.index, ctx.last, ctx.on_gradient = index, len(lead) - 1, on_gradient
        padded = x.new_zeros((*lead, *x.shape[1:]))
        padded.flatten(0, ctx.last)[index] = x
        return padded

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.on_gradient is not None:
            ctx.on_gradient(grad)
        return grad.reshape(-1, *grad.shape[ctx.last + 1 :]).index_select(0, ctx.index), None, None, None


def has_holes(real: Tensor) -> bool:
    """Whether some row has padding between two real tokens."""
    runs = (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0]
    return bool((runs > 1).any())
