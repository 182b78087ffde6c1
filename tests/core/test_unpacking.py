"""The kernel that unpacks 4-bit weights gives bitsandbytes' bits, or is not used."""

from unittest import mock

import pytest
import torch

from liger_autopatch.core.quantised import four_bit, kernels
from liger_autopatch.core.runtime import KernelError
from tests.ops.tensors import BF16, FP16, FP32
from tests.support.compare import DEVICE

bnb = pytest.importorskip("bitsandbytes")


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    monkeypatch.setattr(four_bit, "_tables", {})
    with mock.patch.object(kernels, "unpack", wraps=kernels.unpack) as spy:
        yield spy


def packed(shape=(72, 256), stored=BF16, **options):
    weight = (torch.randn(shape) * torch.rand(shape[0], 1)).to(DEVICE, stored)
    return bnb.functional.quantize_4bit(weight, **{"quant_type": "nf4", "blocksize": 64} | options)


def assert_the_librarys_bits(dtype=BF16, **options):
    """The first weight of a format proves the kernel, and the second gets it."""
    for _ in range(2):
        data, state = packed(**options)
        found = four_bit.unpack(data, state, dtype)
        assert found.dtype == dtype and torch.equal(found, four_bit.by_library(data, state, dtype))


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize(("stored", "dtype"), [(BF16, BF16), (FP16, FP16), (FP32, FP32), (FP32, BF16), (FP16, BF16)])
def test_formats(kernel, is_nested, quant_type, stored, dtype):
    assert_the_librarys_bits(dtype, stored=stored, compress_statistics=is_nested, quant_type=quant_type)
    assert kernel.call_count == 2


@pytest.mark.parametrize("block", [32, 128, 4096])
@pytest.mark.parametrize("storage", [torch.uint8, BF16])
def test_block_sizes_and_storage(kernel, block, storage):
    assert_the_librarys_bits(shape=(48, 256), blocksize=block, quant_storage=storage, compress_statistics=True)
    assert kernel.call_count == 2


@pytest.mark.gpu
def test_a_weight_of_real_size(kernel):
    assert_the_librarys_bits(shape=(14336, 4096), compress_statistics=True)
    assert kernel.call_count == 2


def test_a_last_block_that_is_not_whole_is_left_to_the_library(kernel):
    assert_the_librarys_bits(shape=(5, 40))
    assert not kernel.called


@pytest.mark.parametrize("fault", [KernelError("no compiler"), lambda _, *form: torch.ones(form[0]).to(DEVICE, BF16)])
def test_a_kernel_that_fails_or_differs_is_tried_once(kernel, fault):
    kernel.side_effect = fault
    assert_the_librarys_bits()
    assert kernel.call_count == 1
