"""The depthwise causal convolution: `y[t] = silu(bias + sum of weight[tap] * x[t - (taps - 1 - tap) * dilation])`.

`x` and `y` are (batch, channels, length), and `weight` is (channels, taps). No tap reaches into an earlier document.
Saves its inputs.
"""

from __future__ import annotations

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need
from liger_autopatch.core.runtime import Unsupported, can_launch
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import may_launch_directly, or_reference
from liger_autopatch.core.validation.samples import Sampler
from . import convolution_kernels
from .convolution_kernels import ConvVariant, Inputs
from .documents import continues, require_documents, require_shape, require_tensors, with_sorted_documents

SILU = ("silu", "swish")


class Saved(NamedTuple):
    inputs: Inputs[Tensor]


def reference(variant: ConvVariant, inputs: Inputs[Tensor]) -> Tensor:
    x, weight, bias, documents = inputs
    earlier, length = x.to(torch.promote_types(x.dtype, torch.float32)), x.shape[2]
    kept = continues(documents, earlier.transpose(1, 2))[:, None]
    y = earlier * weight[:, -1:] if bias is None else earlier * weight[:, -1:] + bias[:, None]
    for tap in reversed(range(weight.shape[1] - 1)):
        for _ in range(variant.dilation):
            earlier = F.pad(earlier, (1, 0))[..., :length] * kept
        y = y + earlier * weight[:, tap, None]
    return (F.silu(y) if variant.has_silu else y).to(x.dtype)


def forward(variant: ConvVariant, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Tensor, Saved]:
    return convolution_kernels.forward(variant, inputs), Saved(inputs)


def backward(variant: ConvVariant, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    d_x, d_weight, d_bias = convolution_kernels.backward(variant, saved.inputs, grad, needs.weight, needs.bias)
    return Inputs(d_x if needs.x else None, d_weight, d_bias, None)


def _describe(variant: ConvVariant, inputs: Inputs[Tensor]) -> tuple[ConvVariant, Inputs]:
    x, weight, bias, documents = inputs
    tokens = (0, 2), (-1, samples.length_for([x], -1, samples.LENGTH))
    parameters = samples.weight(weight), samples.like(bias)
    return variant, Inputs(samples.like(x, tokens), *parameters, samples.like(documents, tokens, 0, 4))


_operation = Operation("CausalConv", forward, backward, reference, sampler=Sampler(_describe, with_sorted_documents))


def run(variant: ConvVariant, inputs: Inputs[Tensor]) -> Tensor:
    """Runs the kernel on tensors that it can read. Raises `Unsupported` before it has any effect."""
    convolution_kernels.require_fit(variant, inputs.x, inputs.weight)
    return convolution_kernels.forward(variant, inputs) if may_launch_directly() else _operation(variant, inputs)


@or_reference
def _kernel_or_reference(variant: ConvVariant, inputs: Inputs[Tensor]) -> Tensor:
    if can_launch(*inputs[:3]):
        with contextlib.suppress(Unsupported):
            return run(variant, inputs)
    return reference(variant, inputs)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None, dilation: int = 1,
    initial_state: Tensor | None = None, return_state: bool = False, documents: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """The depthwise causal convolution of `x`, (batch, channels, length), with `weight`, (channels, taps).

    `x` may be the transpose of a (batch, length, channels) tensor, and the result is then laid out so too. `activation`
    is None or "silu". A state is the last `(taps - 1) * dilation` inputs.
    """
    if activation not in (None, *SILU) or type(dilation) is not int or dilation < 1:
        raise ValueError(f"activation is {activation!r} and dilation {dilation!r}; use None or 'silu', and at least 1")
    require_tensors(x=x, weight=weight)
    if x.ndim != 3 or weight.ndim != 2 or len(weight) != x.shape[1] or not weight.shape[1]:
        raise ValueError(
            f"x and weight have shapes {tuple(x.shape)} and {tuple(weight.shape)}; they must be (batch, channels, "
            "length) and (channels, taps)"
        )
    require_shape("bias", bias, len(weight))
    require_documents(documents, len(x), x.shape[2], x.device)
    length, reach = x.shape[2], (weight.shape[1] - 1) * dilation
    require_shape("initial_state", initial_state, *x.shape[:2], reach)
    if initial_state is not None:
        earlier = initial_state.to(x.dtype)
        is_channels_last = convolution_kernels.has_channels_last(x)
        x = torch.cat([earlier.mT, x.mT], 1).mT if is_channels_last else torch.cat([earlier, x], 2)
        if documents is not None:
            documents = torch.cat([documents[:, :1].expand(-1, reach), documents], 1) if length else None
    y = _kernel_or_reference(ConvVariant(activation is not None, dilation), Inputs(x, weight, bias, documents))
    y = y if initial_state is None else y[..., reach:]
    if not return_state:
        return y
    if documents is not None:  # The state must not hold tokens from before the last document.
        starts_after = F.pad(documents[:, 1:] != documents[:, :-1], (0, 1)).flip(1).cumsum(1).flip(1)
        x = x * (starts_after[:, None, : x.shape[2]] == 0)
    return y, F.pad(x[..., max(x.shape[2] - reach, 0) :], (max(reach - x.shape[2], 0), 0)).clone()
