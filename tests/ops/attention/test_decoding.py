"""Attention for one new token, on a cache whose address and length it reads from a table."""

from unittest import mock

import pytest
import torch

from liger_autopatch.ops.attention import decoding
from liger_autopatch.ops.attention.operation import Options
from liger_autopatch.ops.common.splitting import COUNTERS
from tests.support.compare import DEVICE, assert_accurate

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Rows, heads, key heads, cached keys, and the sizes of a key and of a value.
SHAPES = [(1, 1, 1, 1, 8, 8), (2, 4, 2, 70, 32, 32), (2, 19, 1, 37, 20, 12)]
SHAPES += [
    pytest.param(*shape, marks=pytest.mark.gpu)
    for shape in (
        (8, 16, 8, 513, 128, 128),
        (64, 16, 8, 400, 128, 128),
        (1, 32, 8, 12288, 64, 64),
        (3, 4, 1, 2049, 256, 256),
        (2, 8, 2, 700, 512, 512),
        (2, 16, 16, 300, 192, 128),
    )
]


def eager(q, k, v, mask, options, sinks):
    k, v = (x.to(q.dtype).repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype).view(1, -1, 1, 1).expand(len(q), -1, 1, 1)], 3)
    weights = scores.softmax(3, dtype=torch.promote_types(q.dtype, FP32))[..., : k.shape[2]]
    return (weights.to(q.dtype) @ v).transpose(1, 2)


def attend(q, keys, values, mask, options, sinks=None, is_given_all=False):
    """The last key and value are the new ones. Returns the result, once the cache has proved to be right."""
    length, counters = keys.shape[2] - 1, torch.zeros(COUNTERS, dtype=torch.int32, device=DEVICE)
    slabs = [torch.nn.functional.pad(x[:, :, :-1], (0, 0, 0, 3), value=torch.nan) for x in (keys, values)]
    of_mask = () if mask is None else (mask.data_ptr(), mask.stride(0) * (len(mask) > 1), mask.stride(1))
    table = torch.tensor(decoding.TableRow(*[x.data_ptr() for x in slabs], length + 3, length, *of_mask), device=DEVICE)
    of_masks = (None, False) if mask is None else (mask.dtype, mask.shape[1] > 1)
    appending = decoding.Table(table, (keys.dtype, values.dtype), *of_masks)
    out = decoding.run(options, q, keys[:, :, -1:], values[:, :, -1:].to(q.dtype), sinks, appending, counters)
    if is_given_all:
        out = decoding.run(options, q, *slabs, sinks, decoding.Table(table, None, *of_masks), counters)
    for slab, expected in zip(slabs, (keys, values), strict=True):
        assert torch.equal(slab[:, :, : length + 1], expected) and slab[:, :, length + 1 :].isnan().all()
    assert not counters.any()
    return out


def inputs(rows, heads, key_heads, length, size, value_size, dtype, cached=None):
    torch.manual_seed(0)
    shapes = (heads, 1, size), (key_heads, length + 1, size), (key_heads, length + 1, value_size)
    q, k, v = (torch.randn(rows, *shape, device=DEVICE).to(dtype) for shape in shapes)
    return q, k.to(cached or dtype), v.to(cached or dtype)


def check(q, k, v, mask, options, sinks=None, is_given_all=False):
    out = attend(q, k, v, mask, options, sinks, is_given_all)
    assert_accurate(out, eager(q, k, v, mask, options, sinks), eager(q.double(), k, v, mask, options, sinks))
    return out


def left_padding(k):
    return torch.arange(k.shape[2], device=DEVICE) >= torch.arange(len(k), device=DEVICE).view(-1, 1, 1, 1) % 4 * 9


@pytest.mark.parametrize(("dtype", "cached"), [(BF16, None), (BF16, FP32), (FP16, None), (FP32, None)])
@pytest.mark.parametrize(("rows", "heads", "key_heads", "length", "size", "value_size"), SHAPES)
def test_left_padded_rows(rows, heads, key_heads, length, size, value_size, dtype, cached):
    q, k, v = inputs(rows, heads, key_heads, length, size, value_size, dtype, cached)
    check(q, k, v, left_padding(k), Options(size**-0.5))


@pytest.mark.parametrize("splits", [1, 2, 16])
@pytest.mark.parametrize("mask", ["none", "holes", "additive", "for each head", "for all rows"])
def test_masks_sinks_and_a_cap_with_keys_that_programs_share(mask, splits):
    q, k, v = inputs(2, 4, 2, 75, 16, 16, BF16)
    seen = torch.rand(2, 4, 1, 76, device=DEVICE) > 0.5
    seen[..., :40] = False
    masks = {"none": None, "holes": seen[:, :1], "for each head": seen, "for all rows": seen[:1, :1]}
    masks["additive"] = (
        torch.randn(2, 1, 1, 76, device=DEVICE).to(BF16).masked_fill(~seen[:, :1], torch.finfo(BF16).min)
    )
    arguments = q, k, v, masks[mask], Options(0.7, 2.0), torch.randn(4, device=DEVICE)
    with mock.patch.object(decoding, "choose_tiling", lambda *_: decoding.DecodingTiling(16, 16, splits, 4, 2)):
        check(*arguments, is_given_all=True)
        first = check(*arguments)
        assert all(torch.equal(first, attend(*arguments)) for _ in range(100 * (DEVICE.type == "cuda")))


def test_a_row_that_sees_no_key():
    """SDPA gives it zeros, and an additive mask's lowest value gives it the mean of the values."""
    q, k, v = inputs(1, 2, 1, 20, 16, 16, FP32)
    hidden = torch.zeros(1, 1, 1, 21, dtype=torch.bool, device=DEVICE)
    assert not attend(q, k, v, hidden, Options(0.25)).any()
    out = attend(q, k, v, torch.full_like(hidden, torch.finfo(FP32).min, dtype=FP32), Options(0.25))
    torch.testing.assert_close(out, v.mean(2, keepdim=True).expand(1, 1, 2, 16))
