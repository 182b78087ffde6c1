"""Dropout in a graph. Seeds and masks are drawn before each replay, at the batch's own shape, to equal eager's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.core.runtime import Declined
from liger_autopatch.layer.plan import KeepsPlans
from liger_autopatch.ops.common.dropout import draw_mask, draw_seed
from .pool import Buffer, Pool


class RandomInput(NamedTuple):
    buffer: Buffer
    rate: float | None  # It is None for a seed, from which kernels in the graph make their own masks.
    dtype: torch.dtype  # The mask that a generator gives depends on the dtype of dropout's input.

    def draw(self, out: Tensor) -> Tensor:
        """The result may be `out` itself."""
        if self.rate is None:
            return draw_seed(out.device, out)
        return draw_mask(out.shape, self.dtype, out.device, self.rate, out)


class BufferedDropout(KeepsPlans):
    """While it is active, dropout reads its mask from a buffer. `made` lists what must be drawn, in order."""

    def __init__(self, pool: Pool, token_dim: int | None) -> None:
        super().__init__()
        self.pool, self.token_dim = pool, token_dim
        self.made: list[RandomInput] = []

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return self._drop(args[0], kwargs["p"])
        # Only our kernels call these two functions, since a layer whose own code calls them has no plan.
        if func is torch.native_dropout:
            return None, self._mask(args[0], args[1])
        if func is torch.randint:
            seed = self.pool.buffer(("seed", len(self.made)), args[1], torch.int64)
            self.made.append(RandomInput(seed, None, torch.int64))
            return seed.tensor
        return func(*args, **kwargs)

    def _mask(self, x: Tensor, rate: float) -> Tensor:
        mask = self.pool.buffer(("dropout", len(self.made)), x.shape, torch.bool, self.token_dim)
        self.made.append(RandomInput(mask, rate, x.dtype))
        return mask.tensor

    def _drop(self, x: Tensor, rate: float) -> Tensor:
        if not x.is_contiguous():
            raise Declined("its dropout's mask would follow the strides of a tensor that is not contiguous")
        # This operator computes `x * mask * scale` in one kernel.
        return torch.ops.aten.native_dropout_backward(x, self._mask(x, rate), 1 / (1 - rate))
