"""Attention through torch's flash kernel, on any gpu that has it, whether or not it is faster there."""

import pytest
import torch

from liger_autopatch.core.runtime import DeviceProperties, describe_device
from liger_autopatch.ops.attention import flash as attention_flash
from tests.ops.accuracy import check, check_without_kernels, gradients
from tests.ops.attention.cases import Banded, attention, eager, sdpa
from tests.ops.tensors import BF16, FP16, FP32, LAYOUTS
from tests.support.activation import deterministic
from tests.support.compare import DEVICE

LENGTHS = [1, 250, 49, 0, 7, 293]


@pytest.fixture
def flash(monkeypatch):
    if not attention_flash.is_known(describe_device(DEVICE), torch.__version__):
        pytest.skip("torch's flash kernel is not used here")
    monkeypatch.setattr(attention_flash, "is_faster", lambda *_: True)
    attention_flash._suits.cache_clear()
    yield
    attention_flash._suits.cache_clear()


def banded(dtype=BF16, before=None, after=0, lengths=LENGTHS, **options):
    return attention(dtype, (2, 300), None, Banded(lengths, before, after), (4, 2), **{"size": 64} | options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("before", "after"), [(None, 0), (None, None), (31, 0), (16, 16), (None, 5), (5, None), (999, 0)]
)
def test_bands(flash, dtype, before, after):
    check_without_kernels(banded(dtype, before, after, stock=sdpa))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"has_sinks": True}, {"has_sinks": True, "lengths": [1] * 600}, {"size": 72}], ids=str
)
def test_sinks_and_sizes(flash, options):
    check_without_kernels(banded(**options))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [*LAYOUTS, torch.Tensor.contiguous])
def test_strides(flash, layout):
    check_without_kernels(banded().laid_out(layout), seed_layout=layout)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"dtype": FP32}, {"softcap": 5.0}, {"dropout": 0.1}, {"size": 20}, {"value_size": 32}], ids=str
)
def test_what_it_lacks_goes_to_our_kernel(flash, options):
    check(banded(stock=eager, **options))


@pytest.mark.gpu
def test_a_backward_that_must_be_deterministic_is_ours(flash):
    def deterministically(*arguments):
        with deterministic():
            return gradients(*arguments)

    check(banded(has_sinks=True).but(forward=()), backward=deterministically)


@pytest.mark.parametrize(
    ("is_nvidia", "major", "version", "is_known"),
    [
        (True, 8, "2.11.0+cu130", True),
        (True, 8, "2.10.1", False),
        (True, 7, "2.13.0", False),
        (False, 9, "2.13.0", False),
    ],
)
def test_where_it_is_known(is_nvidia, major, version, is_known):
    assert attention_flash.is_known(DeviceProperties(1, is_nvidia, major, 2**16), version) == is_known
