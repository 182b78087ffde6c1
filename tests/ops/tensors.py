"""Test inputs, and the ways a tensor can lie in memory."""

import pytest
import torch

from tests.support.compare import DEVICE

FP32, BF16, FP16 = DTYPES = torch.float32, torch.bfloat16, torch.float16
ON_GPU = DEVICE.type == "cuda"

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "bf16", "fp16"])
fp32_and_bf16 = pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])


def normal(*shape, dtype=FP32, mean=0.0, deviation=1.0):
    """Drawn on the CPU, so that a seed means the same values on every device."""
    return (torch.randn(shape) * deviation + mean).to(DEVICE, dtype)


def integers(below, *shape):
    return torch.randint(below, shape).to(DEVICE)


def plain(x):
    return x


def transposed(x):
    """Columns that are not adjacent."""
    return x.mT.contiguous().mT if x.ndim > 1 else torch.stack([x, x], -1)[..., 0]


def sliced(x):
    """A misaligned start and an odd row stride, inside a buffer whose other values spoil any result that reads them."""
    if x.ndim == 0:
        return x
    width = x.shape[-1]
    buffer = x.new_full((*x.shape[:-1], width + 3 - width % 2), torch.nan if x.is_floating_point() else 2**30)
    return buffer[..., 1 : 1 + width].copy_(x)


def expanded(x):
    """The first slice repeated with a stride of zero."""
    return x[:1].expand_as(x) if x.ndim > 1 else x


def uniform(x):
    """What `y.sum().backward()` sends: ones with every stride zero."""
    return x.new_ones(()).expand_as(x)


LAYOUTS = (plain, transposed, sliced, expanded)
