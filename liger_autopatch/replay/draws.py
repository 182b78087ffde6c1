"""Dropout. Its masks are drawn outside the graph and at the batch's own shape, so they are the ordinary path's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.runtime import Declined
from ..layer.plan import KeepsPlans
from ..ops.attention import draw_seed
from .pool import Buffer, Pool


class Draw(NamedTuple):
    buffer: Buffer
    rate: float | None  # None for the seed of attention's dropout
    dtype: torch.dtype  # of what is dropped: the mask that a generator gives depends on it

    def make(self, length: int) -> None:
        target = self.buffer.real(length)
        if self.rate is None:
            target.copy_(draw_seed(target.device))
        else:
            dropped = torch.empty(target.shape, dtype=self.dtype, device=target.device)
            target.copy_(torch.native_dropout(dropped, self.rate, True)[1])


class Draws(KeepsPlans):
    """While it is active, dropout reads its mask from a buffer. `made` lists what must be drawn, in order."""

    def __init__(self, pool: Pool, token_dim: int | None) -> None:
        super().__init__()
        self.pool, self.token_dim = pool, token_dim
        self.made: list[Draw] = []

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return self._drop(args[0], kwargs["p"])
        if func is torch.randint:  # only attention's kernel: a layer that calls it has no plan
            seed = self.pool.buffer(("seed", len(self.made)), args[1], torch.int64)
            self.made.append(Draw(seed, None, torch.int64))
            return seed.tensor
        return func(*args, **kwargs)

    def _drop(self, x: Tensor, rate: float) -> Tensor:
        if not x.is_contiguous():
            raise Declined("its dropout's mask would follow the strides of a tensor that is not contiguous")
        mask = self.pool.buffer(("dropout", len(self.made)), x.shape, torch.bool, self.token_dim)
        self.made.append(Draw(mask, rate, x.dtype))
        return torch.ops.aten.native_dropout_backward(x, mask.tensor, 1 / (1 - rate))  # x * mask * scale, in one kernel
