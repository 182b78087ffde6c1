"""An adapter's matmuls under dropout, and the masks that are drawn without torch's dropout."""

from unittest import mock

import pytest
import torch

from liger_autopatch.ops.common import dropout
from liger_autopatch.ops.linear import masked
from tests.support.compare import DEVICE, assert_accurate

SHAPES = [(1, 8, 1), (37, 200, 8), (130, 256, 16), (70, 136, 24), (33, 520, 64)]
SHAPES += [
    pytest.param(4301, width, rank, marks=pytest.mark.gpu) for width, rank in ((2048, 16), (6144, 32), (896, 64))
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "width", "rank"), SHAPES)
def test_the_three_matmuls(rows, width, rank, dtype):
    torch.manual_seed(0)
    x, earlier = torch.randn(2, rows, width + 8, device=DEVICE).to(dtype)[..., :width]
    a, grad = (torch.randn(size, device=DEVICE).to(dtype) / 8 for size in ((rank, width), (rows, 2 * rank)))
    mask, grad, out = torch.rand(rows, width, device=DEVICE) > 0.25, grad[:, rank:], grad.new_zeros(rows, 3 * rank)

    def formulas(x, a, grad, earlier):
        return (x * mask) @ a.t() * 0.5, grad.t() @ (x * mask), grad @ a * mask, grad @ a * mask + earlier

    with mock.patch.object(masked, "apply", side_effect=AssertionError):
        masked.low_rank(out[:, rank : 2 * rank], x, mask, a, 0.5)
        of_x = [masked.add_gradient_of_x(total, grad, a, mask) for total in (None, earlier.contiguous().clone())]
        ours = out[:, rank : 2 * rank], masked.gradient_of_a(x, mask, grad).to(dtype), *of_x
    exact = formulas(*(y.double() for y in (x, a, grad, earlier)))
    for at, results in enumerate(zip(ours, formulas(x, a, grad, earlier), exact, strict=True)):
        assert_accurate(*results, f"result {at}")
    assert not out[:, :rank].any() and not out[:, 2 * rank :].any()


def test_a_dropped_nan_spreads_as_in_stock():
    x, a, out = (torch.ones(size, dtype=torch.bfloat16, device=DEVICE) for size in ((2, 32), (4, 32), (2, 4)))
    x[0, 3] = torch.nan
    masked.low_rank(out, x, x == 1, a, 1.0)
    assert out[0].isnan().all() and (out[1] == 32).all()


def test_a_mask_holds_philoxs_numbers():
    """Philox's published answer for a zero key and counter is 6627e8d5, e169c58d, bc57ac4c, 9b00dbd8."""
    mask = torch.empty(4096, dtype=torch.bool, device=DEVICE)
    for share, first in ((0.5, [1, 0, 0, 0]), (0.7, [1, 0, 0, 1]), (0.8, [1, 0, 1, 1])):
        assert dropout.fill(mask, 1 - share, 0, 0, dropout.Dealing(256, 8, 4)) == 16
        assert mask[:4].tolist() == first and abs(mask.float().mean() - share) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("seed", "offset"), [(0, 0), (2**64 - 3, 2**34 - 8), (2**31 + 5, 2**33 + 4)])
def test_masks_and_the_generator_are_torchs(dtype, seed, offset):
    def draws(draw):
        generator.manual_seed(seed).set_offset(offset)
        shapes = [(1024, 2048), (1, 4301, 2048), (3, 1111, 6144), (2053, 1032), (2049, 1027), (5, 8)]
        return [(draw(torch.Size(shape), rate), generator.get_offset()) for shape in shapes for rate in (0.05, 0.6)]

    device, generator = torch.device("cuda", 0), torch.cuda.default_generators[0]
    expected = draws(
        lambda shape, rate: torch.native_dropout(torch.ones(shape, dtype=dtype, device=device), rate, True)[1]
    )
    assert dropout.dealing_of(device, dtype) is not None
    with mock.patch.object(dropout, "fill", wraps=dropout.fill) as fill:
        ours = draws(lambda shape, rate: dropout.draw_mask(shape, dtype, device, rate))
    assert fill.call_count == 8
    assert all(torch.equal(a[0], b[0]) and a[1] == b[1] for a, b in zip(ours, expected, strict=True))
