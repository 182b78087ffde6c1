"""A 4-bit layer's matmul that cannot share its dtype or its weight with the matmuls around it.

`y = (x.to(compute) W' + bias).to(x.dtype)`, as bitsandbytes has it. So an fp32 adapter over a bf16 matmul keeps its
precision. The gradient of `x` may use another rounding of `W`, again as in bitsandbytes.
"""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.core.quantised.four_bit import Packed
from liger_autopatch.core.runtime import cast


class OwnMatmul:
    """It takes the place of a layer's weight for one pass, and dequantises only what that pass reads."""

    def __init__(self, packed: Packed) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return self._packed.shape[0]

    @functools.cached_property
    def _weight(self) -> Tensor:
        return self._packed.unpack()

    @functools.cached_property
    def _weight_for_gradient(self) -> Tensor:
        unpack = self._packed.unpack_for_gradient
        return self._weight if unpack is None else unpack()

    def output(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self._weight
        return cast(F.linear(cast(x, weight.dtype), weight, cast(bias, weight.dtype)), x.dtype)

    def input_gradient(self, grad: Tensor) -> Tensor:
        """The result is in the compute dtype."""
        weight = self._weight_for_gradient
        return torch.mm(cast(grad, weight.dtype), weight)

    def reference(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`output`, from which autograd derives `input_gradient`."""
        if self._packed.unpack_for_gradient is None or not x.requires_grad:
            return self.output(x, bias)
        weight = self._weight_for_gradient
        zeros = F.linear(cast(x - x.detach(), weight.dtype), weight)
        return self.output(x.detach(), bias) + cast(zeros, x.dtype)
