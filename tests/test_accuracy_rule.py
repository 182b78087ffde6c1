"""The pooling that the tests of kernels and models rely on: it must excuse chance, and nothing else."""

import pytest
import torch

from tests.support.compare import pooled_differences


def trial(our_error, stock_error=1, size=1.0):
    """The errors are relative, in thousandths."""
    reference = torch.full((4,), size, dtype=torch.float64)
    ours, stock = ((reference * (1 + error / 1000)).float() for error in (our_error, stock_error))
    return {"x": ours}, {"x": stock}, {"x": reference}


@pytest.mark.parametrize("size", [0.01, 1.0, 100.0])
def test_a_batch_on_which_stock_is_lucky_does_not_decide_alone(size):
    assert not pooled_differences([trial(1, stock_error=0.2, size=size), *[trial(1)] * 15])


@pytest.mark.parametrize("size", [0.01, 1.0, 100.0])
def test_a_fault_in_one_batch_is_not_hidden_by_the_others(size):
    assert "more than twice" in pooled_differences([trial(10, size=size), *[trial(1)] * 15])["x"]


@pytest.mark.parametrize(("error", "passes"), [(1.9, True), (2.1, False)])
def test_a_steady_error_may_be_twice_stocks(error, passes):
    assert (not pooled_differences([trial(error, size=2.0**power) for power in range(16)])) == passes
