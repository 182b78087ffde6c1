import pytest
import torch

from liger_autopatch import kernels
from liger_autopatch.core import runtime
from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking
from liger_autopatch.ops.moe import grouped_matmul as grouped_gemm
from liger_autopatch.ops.moe import operation as experts
from liger_autopatch.ops.moe.kernels import ExpertsVariant
from tests.ops.accuracy import check, check_without_kernels
from tests.ops.activation.cases import CLAMPED
from tests.ops.moe.cases import EXPERTS, moe
from tests.ops.tensors import BF16, FP32, each_dtype, fp32_and_bf16, integers, normal
from tests.support.compare import DEVICE


def on_triton(case):
    return case.but(forward=[*case.forward, "_rows_by_weight"], backward=[*case.backward, "_rows_by_rows"])


@pytest.fixture(params=["triton", pytest.param("torch", marks=pytest.mark.gpu)])
def on_each_back_end(request, monkeypatch, launches):
    """Checks a bf16 case, and that the grouped matmuls ran where they were meant to."""
    device = runtime.describe_device(DEVICE)
    if request.param == "torch" and not grouped_gemm.is_torchs_right(device, torch.__version__):
        pytest.skip("torch's grouped matmul is not used here")
    monkeypatch.setattr(grouped_gemm, "PREFER_TORCH", request.param == "torch")

    def run(case):
        check(on_triton(case) if request.param == "triton" else case)
        assert request.param == "triton" or not {"_rows_by_weight", "_rows_by_rows"} & set(launches)

    return run


@each_dtype
def test_experts(dtype, monkeypatch):
    monkeypatch.setattr(grouped_gemm, "PREFER_TORCH", False)
    check(on_triton(moe(dtype)))


def test_groups_of_several_tiles(on_each_back_end):
    on_each_back_end(moe(BF16, rows=(350,)))


@pytest.mark.parametrize("empty", [0, 2, EXPERTS - 1])
def test_an_expert_with_no_tokens(empty, on_each_back_end):
    on_each_back_end(moe(BF16).changing(index=lambda index: index.masked_fill(index == empty, 1)))


def test_all_tokens_on_one_expert(on_each_back_end):
    on_each_back_end(moe(BF16).changing(index=lambda index: torch.full_like(index, 3)))


@pytest.mark.parametrize("outside", [EXPERTS, -1, 2**16 + 1])
def test_ids_of_another_ranks_experts_add_nothing(outside, on_each_back_end):
    on_each_back_end(moe(BF16, has_biases=True).changing(index=lambda index: index.masked_fill(index == 1, outside)))


def test_no_token_for_this_ranks_experts(on_each_back_end):
    on_each_back_end(moe(BF16, has_biases=True).changing(index=lambda index: torch.full_like(index, EXPERTS)))


def test_transposed_weights_with_biases_and_clamps(on_each_back_end):
    on_each_back_end(moe(BF16, variant=ExpertsVariant(CLAMPED, transposed=True), has_biases=True))


def test_biases_in_fp32():
    check(on_triton(moe(FP32, has_biases=True)))


def test_ungated_experts():
    check(moe(BF16, variant=ExpertsVariant(ActivationVariant("relu2", GatePacking.UNGATED))))


def test_fp32_routing_weights_and_int32_ids():
    check(moe(BF16, routing_dtype=FP32).changing(index=torch.Tensor.int))


def test_a_width_that_torchs_grouped_matmul_cannot_take():
    check(on_triton(moe(BF16, width=133)))


def test_autocast_over_fp32_weights():
    def ours(x, index, routing, gate_up, down):
        return experts.run(ExpertsVariant(), experts.Inputs(index, x, routing, gate_up, down))

    check(moe(FP32).but(ours=ours, autocast=BF16))


@pytest.mark.gpu
@fp32_and_bf16
def test_the_cpu_never_waits_for_the_routing(dtype, launches):
    case = moe(dtype, has_biases=True)
    leaves = case.leaves(case.inputs())
    case.ours(**leaves).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        case.ours(**leaves).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert launches.count("_activation") == 4


def test_bad_shapes_are_named():
    x, index, routing, gate_up, down = normal(3, 8), integers(2, 3, 1), normal(3, 1), normal(2, 12, 8), normal(2, 8, 6)
    with pytest.raises(ValueError, match=r"\(3, 8\), \(2, 1\), \(3, 1\)"):
        kernels.moe(x, index[:2], routing, gate_up, down)
    with pytest.raises(ValueError, match=r"weights \(2, 12, 8\) and \(2, 6, 8\) do not fit"):
        kernels.moe(x, index, routing, gate_up, down.mT)


@pytest.mark.parametrize(
    ("major", "version", "expected"),
    [(9, "2.11.0+cu130", True), (9, "2.16.0", True), (9, "2.8.0", False), (10, "2.13.0", False), (8, "2.13.0", False)],
)
def test_torchs_grouped_matmul_is_used_only_where_it_is_known_to_be_right(major, version, expected):
    assert grouped_gemm.is_torchs_right(runtime.DeviceProperties(132, True, major, 2**17), version) is expected


def test_gpus_without_tensor_cores_for_triton_get_the_reference(monkeypatch):
    monkeypatch.setattr(runtime, "describe_device", lambda _: runtime.DeviceProperties(40, True, 7, 2**16))
    check_without_kernels(moe(FP32))
