"""Long calls give the same bits every time, in each kernel that uses Hopper's asynchronous matmuls.

Triton 3.6 omits a fence around them (triton#9610). A race would show as a rare difference while the GPU is full.
"""

import pytest
import torch

from liger_autopatch.ops.moe import grouped_matmul as grouped_gemm
from tests.ops.accuracy import random_like, step
from tests.ops.attention import cases as attention
from tests.ops.tensors import BF16
from tests.support.compare import DEVICE

pytestmark = pytest.mark.gpu
REPEATS = 200


def assert_repeatable(call):
    """Every other call competes with copies on a second stream, which changes the timing of its loads."""
    __tracebackhide__ = True
    first, other, traffic = call(), torch.cuda.Stream(), torch.empty(2**28, dtype=torch.uint8, device=DEVICE)
    assert all(x.isfinite().all() and x.any() for x in first)
    differences = torch.zeros(len(first), dtype=torch.int64, device=DEVICE)
    for repeat in range(REPEATS):
        if repeat % 2:
            other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                for _ in range(8):
                    traffic.add_(1)
        differences += torch.stack([(x != y).any() for x, y in zip(call(), first, strict=True)])
    torch.cuda.synchronize()
    assert not differences.any(), f"the results differed in {differences.tolist()} of {REPEATS} calls"


@pytest.mark.parametrize("size", [64, 128, *(pytest.param(size, marks=pytest.mark.slow) for size in (256, 512))])
def test_attention(launches, size):
    case = attention.attention(BF16, rows=(1, 8000), keys=None, mask=attention.causal, heads=(8, 4), size=size)
    inputs = case.inputs()
    seeds = [random_like(inputs["q"].transpose(1, 2))]
    assert_repeatable(lambda: list(step(case, case.ours, inputs, seeds).values()))
    assert all(launches.count(name) > REPEATS for name in (*case.forward, *case.backward))


def test_grouped_matmuls(launches, monkeypatch):
    monkeypatch.setattr(grouped_gemm, "PREFER_TORCH", False)
    x, grad, weight = (
        torch.randn(shape, device=DEVICE).to(BF16) for shape in ((32768, 2048),) * 2 + ((8, 2048, 2048),)
    )
    ends = torch.tensor([100, 100, 5000, 9001, 20000, 20001, 30000, 32768], dtype=torch.int32, device=DEVICE)
    assert_repeatable(
        lambda: [
            grouped_gemm.rows_by_weight(x, weight, ends),
            grouped_gemm.rows_by_weight(grad, weight.mT, ends),
            grouped_gemm.rows_by_rows(x, grad, ends),
        ]
    )
    assert launches.count("_rows_by_weight") > 2 * REPEATS and launches.count("_rows_by_rows") > REPEATS
