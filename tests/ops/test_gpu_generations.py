"""What each kind of GPU is given, where its compiler has a known fault or its shared memory is small."""

import functools
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from liger_autopatch.core import runtime
from liger_autopatch.ops.attention import launchers as attention
from liger_autopatch.ops.attention import tiling as attention_tiling
from liger_autopatch.ops.common import matmul as gemm
from liger_autopatch.ops.moe import grouped_matmul as grouped_gemm
from liger_autopatch.ops.scan.chunked import launchers as scan
from liger_autopatch.ops.scan.chunked import tiling as scan_tiling
from tests.ops.accuracy import check, check_without_kernels
from tests.ops.attention import cases as attention_cases
from tests.ops.catalogue import lora
from tests.ops.moe.cases import moe
from tests.ops.scan.cases import delta_rule, ssm_scan
from tests.ops.tensors import BF16, FP16
from tests.support.compare import DEVICE

T4, B200 = runtime.DeviceProperties(40, True, 7, 64 * 1024), runtime.DeviceProperties(148, True, 10, 227 * 1024)


@pytest.fixture
def present(monkeypatch):
    """Makes the launchers choose as for another GPU and Triton."""

    def present(gpu, triton="3.6.0"):
        monkeypatch.setattr(runtime, "TRITON_VERSION", TorchVersion(triton))
        for module in (attention, gemm, grouped_gemm, scan_tiling):
            monkeypatch.setattr(module, "describe_device", lambda _: gpu)
        for module, name in ((attention, "_setup"), (scan, "tiling_for"), (grouped_gemm, "_has_torchs")):
            monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))

    return present


@pytest.mark.parametrize(
    ("major", "triton", "rows"),
    [(10, "3.6.0", 32), (11, "3.7.1+git1f0e", 32), (10, "3.8.0", 64), (10, "3.10.0", 64), (12, "3.6.0", 64)],
)
def test_attention_holds_32_rows_only_where_64_would_race(present, major, triton, rows):
    present(gpu := B200._replace(major=major), triton)
    assert {tiling.held for tiling in attention_tiling.choose(gpu, 128, 2)[:3]} == {rows}


def test_the_kernels_that_blackwell_keeps_are_accurate(present):
    present(B200)
    check(attention_cases.attention(BF16, rows=(1, 70), keys=None, heads=(2, 1), mask=attention_cases.causal))
    check(lora(BF16, rows=(1, 70)).but(forward=["_low_rank_gemm"], backward=["_low_rank_gemm"]))


def test_experts_on_blackwell_need_triton_3_8(present):
    present(B200, "3.7.0")
    check_without_kernels(moe(BF16))
    present(B200, "3.8.0")
    check(moe(BF16).but(forward=["_rows_by_weight"], backward=["_rows_by_rows"]))


@pytest.mark.parametrize(("build", "dtype"), [(delta_rule, FP16), (ssm_scan, BF16)])
def test_scans_without_tensor_cores_take_the_fp32_tiling(present, build, dtype):
    present(T4)
    assert scan.tiling_for(DEVICE, dtype, 256, 128, True) == scan.tiling_for(DEVICE, torch.float32, 256, 128, True)
    check(build(dtype, rows=(1, 37), has_state=True, starts=(20,)))


@pytest.mark.parametrize(("ptxas", "values"), [("12.8", 32), ("13.1", 32), ("13.3", 64), ("14.0", 64)])
def test_scans_hold_64_values_only_where_wgmma_is_assembled_correctly(present, monkeypatch, ptxas, values):
    from triton.backends.nvidia import compiler

    present(runtime.DeviceProperties(132, True, 9, 227 * 1024))
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(compiler, "get_ptxas", lambda _: mock.Mock(version=ptxas))
    assert scan.tiling_for(DEVICE, BF16, 128, 128, True).along_row.values == values


def test_every_gpu_in_use_is_idle_before_the_cache_is_emptied(monkeypatch):
    cuda = mock.Mock(device_count=lambda: 3, memory_reserved=[2**21, 0, 2**21].__getitem__)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        runtime.empty_cache()
    assert cuda.mock_calls == [mock.call.synchronize(0), mock.call.synchronize(2), mock.call.empty_cache()]
