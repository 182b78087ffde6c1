"""Bit masks hold Philox's numbers, keep stock's share, and are independent of each other."""

import itertools
import math
from unittest import mock

import pytest
import torch

from liger_autopatch.core.runtime import KernelError
from liger_autopatch.ops.linear import bit_masks
from tests.support.compare import DEVICE

ROWS, WIDTH = 256, 2048


def given(seed=(1, 2), places=range(ROWS), adapter=1, width=WIDTH, rate=0.5):
    return torch.tensor(seed, device=DEVICE), torch.tensor(places, device=DEVICE), adapter, width, rate


def drawn(width=WIDTH, **options):
    return bit_masks.as_booleans(bit_masks.draw(*given(width=width, **options)), width)


def standardised(mask, rate):
    return (mask.double() - (1 - rate)) / math.sqrt(rate * (1 - rate))


def assert_centred(x):
    """Its values should be uncorrelated, with a mean of 0 and a variance of 1."""
    __tracebackhide__ = True
    assert abs(x.sum()) < 4.5 * math.sqrt(x.numel())


def test_the_generator_is_philox(monkeypatch):
    """These are the published answers for a zero key and counter, after 7 rounds and after 10."""
    answers = {7: "5f6fb709 0d893f64 4f121f81 4f730a48", 10: "6627e8d5 e169c58d bc57ac4c 9b00dbd8"}
    for rounds, answer in answers.items():
        monkeypatch.setattr(bit_masks, "ROUNDS", rounds)
        found = bit_masks.philox(torch.tensor([0, 0]), [torch.tensor(0)] * 4)
        assert " ".join(f"{x.item():08x}" for x in found) == answer


@pytest.mark.parametrize("rate", [1e-9, 2**-16, 0.05, 0.5, 1 - 1e-9])
@pytest.mark.parametrize(("places", "width"), [([0], 1), ([], 64), (range(19), 1060), ([2**31 + 7, 2**32 - 1, 3], 96)])
def test_the_kernel_equals_its_reference(places, width, rate):
    seed, places, *others = given((2**31 - 1, 12345), places, 6, width, rate)
    ours = bit_masks.as_booleans(bit_masks.draw(seed, places.long(), *others), width)
    assert torch.equal(ours, bit_masks.reference(seed, places.long(), *others))
    assert torch.equal(ours, bit_masks.as_booleans(bit_masks.draw_in_pytorch(seed, places.long(), *others), width))


@pytest.mark.gpu
def test_more_rows_than_a_grids_second_axis_can_have():
    options = {"places": range(16 * 2**16 + 5), "width": 32}
    assert torch.equal(drawn(**options)[-99:], drawn(**options | {"places": options["places"][-99:]}))


@pytest.mark.parametrize("rate", [0.001, 0.05, 0.1, 0.5, 0.9])
def test_every_row_column_and_bit_keeps_stocks_share(rate):
    x = standardised(drawn(rate=rate), rate)
    assert_centred(x)
    for groups in (x, x.t(), x.view(-1, bit_masks.WORD).t()):
        scores = groups.sum(1) / math.sqrt(groups.shape[1])
        spread = math.sqrt(2 + (1 / (rate * (1 - rate)) - 6) / groups.shape[1])  # that of a binomial's squared score
        assert_centred((scores.square() - 1) / spread)


def test_the_rate_has_sixteen_bits():
    """Each step of 2^-16 in the rate drops about that share more, and keeps nothing that was dropped."""
    masks = [drawn(rate=(3276 + step) / 2**16) for step in range(5)]
    for earlier, later in itertools.pairwise(masks):
        assert not (later & ~earlier).any() and 0 < (earlier & ~later).sum() < 3 * ROWS * WIDTH / 2**16


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_neighbours_are_independent(rate):
    x = standardised(drawn(rate=rate), rate)
    for down, across in itertools.product((0, 1, 2, 16), (0, 1, 2, 8, 31, 32, 64, 1024)):
        if down or across:
            assert_centred(x[down:, across:] * x[: ROWS - down, : WIDTH - across])
    assert_centred(x[::2, ::2] * x[::2, 1::2] * x[1::2, ::2] * x[1::2, 1::2])
    assert_centred(x[::2, :32] * x[::2, 32:64] * x[1::2, :32] * x[1::2, 32:64])


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_other_adapters_seeds_and_places_are_independent(rate):
    changes = [{}, {"adapter": 2}, {"adapter": 3}, {"seed": (0, 2)}, {"seed": (1, 3)}, {"seed": (2, 1)}]
    masks = [standardised(drawn(rate=rate, **x), rate) for x in (*changes, {"places": range(2**16, 2**16 + ROWS)})]
    for first, second in itertools.combinations(masks, 2):
        assert_centred(first * second)


def test_a_tokens_mask_does_not_depend_on_the_other_tokens():
    assert torch.equal(drawn(places=[40, 3, 17], width=96), drawn(places=range(41), width=96)[[40, 3, 17]])


@pytest.mark.parametrize("fault", [KernelError, lambda *args, draw=bit_masks.draw: ~draw(*args)], ids=["fails", "errs"])
def test_a_faulty_kernel_is_found_before_it_is_used(fault):
    assert bit_masks.can_draw.__wrapped__(DEVICE)
    with mock.patch.object(bit_masks, "draw", side_effect=fault):
        assert not bit_masks.can_draw.__wrapped__(DEVICE)
