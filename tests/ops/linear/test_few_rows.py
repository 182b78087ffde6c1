"""The matmul for a decoding step's few rows."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from liger_autopatch.ops.common.splitting import COUNTERS
from liger_autopatch.ops.linear import few_rows
from liger_autopatch.ops.linear.operation import Projection
from tests.support.compare import DEVICE, assert_accurate

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = [(1, 8, (8,)), (3, 200, (40, 17, 33)), (70, 136, (24, 24))]
SHAPES += [
    pytest.param(*shape, marks=pytest.mark.gpu)
    for shape in ((8, 1024, (2048, 1024, 1024)), (64, 6144, (2048,)), (23, 4864, (896,)), (128, 4096, (14336, 14336)))
]
# The dtypes of the matmuls, the weights and the adapters, and whether autocast is on.
DTYPES = [(BF16, BF16, FP32, True), (BF16, BF16, FP32, False), (BF16, FP32, FP32, True), (FP16, FP16, FP16, False)]


def layer_of(rows, inner, width, weights=BF16, adapters=FP32, rank=8, has_bias=True, drops=False):
    def draw(*shape, dtype):
        return (torch.randn(shape, device=DEVICE) / shape[-1] ** 0.5).to(dtype)

    base = draw(width, inner, dtype=weights), draw(width, dtype=weights) if has_bias else None
    mask = torch.rand(rows, 1, inner, device=DEVICE) > 0.25 if drops else None
    adapter = (draw(rank, inner, dtype=adapters), draw(width, rank, dtype=adapters), 2.0, mask) if rank else ()
    return Projection(*base, *adapter)


def stock(x, layer, dtype=None):
    weight, bias, a, b = (None if y is None else y.to(dtype or y.dtype) for y in layer[:4])
    x = x.to(dtype or x.dtype)
    y = F.linear(x, weight, bias)
    if a is None:
        return y
    dropped = x.to(a.dtype) if layer.mask is None else x.to(a.dtype) * layer.mask
    return (y + F.linear(F.linear(dropped, a), b) * layer.scale).to(y.dtype)


def check(x, layers, launches=1):
    counters = torch.zeros(COUNTERS, dtype=torch.int32, device=DEVICE)
    assert few_rows.suits(x, layers)
    with mock.patch.object(few_rows, "_few_rows", wraps=few_rows._few_rows) as kernel:
        outputs = few_rows.run(x, layers, counters)
    assert kernel.call_count == launches and not counters.any()
    for at, (y, layer) in enumerate(zip(outputs, layers, strict=True)):
        assert_accurate(y, stock(x, layer), stock(x, layer, torch.float64), f"layer {at}")
    return outputs


@pytest.mark.parametrize(("dtype", "weights", "adapters", "is_autocast"), DTYPES)
@pytest.mark.parametrize(("rows", "inner", "widths"), SHAPES)
def test_layers_with_adapters(rows, inner, widths, dtype, weights, adapters, is_autocast):
    torch.manual_seed(0)
    x = torch.randn(rows, 1, inner + 8, device=DEVICE).to(weights)[..., :inner]
    with torch.autocast(DEVICE.type, dtype, is_autocast):
        check(x, [layer_of(rows, inner, width, weights, adapters, drops=rows == 3) for width in widths])


@pytest.mark.parametrize("splits", [2, 8])
@pytest.mark.parametrize("rank", [0, 24, 64])
def test_a_sum_that_programs_share_gives_the_same_bits_every_time(splits, rank):
    torch.manual_seed(0)
    x, layers = torch.randn(5, 1, 300, device=DEVICE).to(BF16), [layer_of(5, 300, 40, rank=rank, has_bias=False)]
    with mock.patch.object(few_rows, "choose_tiling", lambda *_: few_rows.FewRowsTiling(16, 32, 32, splits, 4, 2)):
        first, *others = [check(x, layers)[0] for _ in range(200 if DEVICE.type == "cuda" else 2)]
    assert all(torch.equal(first, other) for other in others)


def test_only_layers_of_one_kind_share_a_launch():
    torch.manual_seed(0)
    kinds = [{}, {"rank": 0}, {}, {"has_bias": False}, {}, {}]
    check(torch.randn(2, 1, 32, device=DEVICE).to(BF16), [layer_of(2, 32, 32, **kind) for kind in kinds], launches=4)


def test_nan_and_infinity_reach_the_rows_that_stock_gives_them_to():
    torch.manual_seed(0)
    x = torch.randn(3, 1, 40, device=DEVICE).to(BF16)
    x[0, 0, 3], x[2, 0, 7] = torch.nan, torch.inf
    (y,) = check(x, [layer_of(3, 40, 40, rank=0)])
    assert y[0].isnan().all() and y[1].isfinite().all() and y[2].isinf().all()


def test_what_it_leaves_to_the_other_matmuls():
    x, layer = torch.zeros(2, 1, 32, dtype=BF16, device=DEVICE), layer_of(2, 32, 32)
    assert not few_rows.suits(x.float(), [layer_of(2, 32, 32, FP32)])
    assert not few_rows.suits(x.expand(2, few_rows.MOST_ROWS, 32), [layer])
    assert not few_rows.suits(x, [layer_of(2, 32, 32, rank=few_rows.MOST_RANK + 1)])
    assert not few_rows.suits(x, [layer._replace(weight=layer.weight.t())])
