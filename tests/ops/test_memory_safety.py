"""No kernel strays outside its buffers, and no result depends on memory that nobody wrote."""

import pytest
import torch

from liger_autopatch.core import runtime
from liger_autopatch.ops.common import matmul as gemm
from liger_autopatch.ops.moe import grouped_matmul as grouped_gemm
from tests.ops.accuracy import check
from tests.ops.catalogue import each_operation
from tests.ops.moe.cases import EXPERTS, moe
from tests.ops.tensors import BF16, normal
from tests.support.activation import deterministic

BAND = 2**16  # bytes
POISON = 0xFF  # NaN in every floating-point type


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@pytest.fixture
def guard_bands(monkeypatch):
    """Every launch works on copies of its buffers that have poison on both sides."""
    launch = runtime.Kernel.__call__

    def guarded(kernel, grid, pointers, *arguments):
        copies = {}

        def moved(tensor):
            original = _bytes(tensor)
            padded = torch.nn.functional.pad(original, (BAND, BAND), value=POISON)
            padded = copies.setdefault(original.data_ptr(), (original, padded))[1]
            offset = tensor.storage_offset() + BAND // tensor.element_size()
            return padded.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

        launch(kernel, grid, tuple(None if pointer is None else moved(pointer) for pointer in pointers), *arguments)
        for original, padded in copies.values():
            assert torch.cat([padded[:BAND], padded[-BAND:]]).eq(POISON).all(), f"{kernel.name} wrote out of bounds"
            original.copy_(padded[BAND:-BAND])

    monkeypatch.setattr(runtime.Kernel, "__call__", guarded)
    monkeypatch.setattr(grouped_gemm, "PREFER_TORCH", False)


@pytest.fixture
def poisoned_allocations():
    """In deterministic mode, torch fills new tensors with NaN."""
    with deterministic():
        yield


@each_operation
def test_guard_bands_stay_whole_and_unread(build, guard_bands, poisoned_allocations):
    check(build(BF16))


def test_rows_of_no_expert_are_never_read(poisoned_allocations):
    check(moe(BF16, has_biases=True).changing(index=lambda index: index.masked_fill(index < 2, EXPERTS)))


def test_the_guard_bands_catch_a_kernel_given_too_many_rows(guard_bands):
    with pytest.raises(AssertionError, match="_rescale wrote out of bounds"):
        gemm._rescale((1, 1), (normal(3, 48, dtype=BF16), normal()), (), (4,), (48, 128, 64), 8)
