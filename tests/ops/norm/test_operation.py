import pytest
import torch

from liger_autopatch import kernels
from liger_autopatch.core import runtime
from liger_autopatch.kernels import NormVariant
from liger_autopatch.ops.norm import operation as norms
from liger_autopatch.ops.norm.launchers import backward_tiling
from tests.ops.accuracy import assert_same_bits, check
from tests.ops.norm import cases
from tests.ops.tensors import BF16, FP16, FP32, each_dtype, fp32_and_bf16, normal
from tests.support.compare import DEVICE

WIDER_THAN_A_BLOCK = norms.WIDEST_BLOCK + 48


@each_dtype
@pytest.mark.parametrize("formula", cases.FORMULAS)
def test_rms_norm(formula, dtype):
    check(cases.rms_norm(dtype, formula=formula))


@pytest.mark.parametrize("formula", ["cast then weight", "weight in fp32"])
def test_each_formula_rounds_where_stock_does(formula, launches):
    """The two differ by one rounding, which the accuracy rule allows; a fifth of the values tell them apart."""
    case = cases.rms_norm(BF16, formula=formula)
    inputs = case.inputs()
    assert (case.ours(**inputs) != case.stock(**inputs)).float().mean() < 0.01
    assert launches == ["norm_forward"]


@pytest.mark.parametrize("formula", ["cast then weight", "one plus weight"])
def test_fp32_weight_in_a_bf16_model(formula):
    check(cases.rms_norm(BF16, formula=formula, weight_dtype=FP32))


@each_dtype
def test_layer_norm(dtype):
    check(cases.layer_norm(dtype))


@pytest.mark.parametrize("parameters", [(), ("weight",), ("bias",)], ids=str)
def test_layer_norm_without_some_parameters(parameters):
    check(cases.layer_norm(BF16, parameters=parameters))


def test_layer_norm_of_values_far_from_zero():
    check(cases.layer_norm(FP32).changing(x=lambda x: x + 1000))


@each_dtype
@pytest.mark.parametrize("gate_first", [False, True])
def test_gated_norm(gate_first, dtype):
    check(cases.gated_norm(dtype, gate_first=gate_first))


def test_sigmoid_gate_over_groups():
    check(cases.gated_norm(BF16, function="sigmoid", gate_first=True, groups=3))


@fp32_and_bf16
def test_grouped_norm(dtype):
    check(cases.grouped_norm(dtype, groups=4))


@each_dtype
def test_residual_norm(dtype):
    check(cases.residual_norm(dtype))


def test_residual_layer_norm():
    check(cases.residual_norm(BF16, centered=True))


def test_residual_norm_without_a_branch():
    check(cases.residual_norm(BF16, has_branch=False))


@pytest.mark.parametrize("unused", [(), (0,), (2,)], ids=["all used", "only the copy", "not the copy"])
def test_fp32_stream_with_a_bf16_branch_and_copy(unused):
    check(cases.residual_norm(FP32, branch_dtype=BF16, copy_dtype=BF16), unused=unused)


def test_residual_norm_with_one_output_unused():
    check(cases.residual_norm(BF16), unused=[1])
    check(cases.residual_norm(BF16).but(backward=()), unused=[0])


@pytest.mark.parametrize("build", [cases.rms_norm, cases.layer_norm])
@pytest.mark.parametrize("width", [37, 200, 512, 768, 1280, 2304, 4096, 5120])
def test_widths(build, width):
    check(build(BF16, width=width))


def test_rows_of_two_values():
    check(cases.rms_norm(BF16, width=2))


@pytest.mark.parametrize(("build", "dtype"), [(cases.rms_norm, BF16), (cases.layer_norm, FP32)])
def test_row_wider_than_a_block(build, dtype):
    check(build(dtype, rows=(3,), width=WIDER_THAN_A_BLOCK))


def test_more_rows_than_the_programs_take_at_once():
    tile_rows, _, _, programs, _ = backward_tiling(cases.WIDTH, 4, DEVICE)
    check(cases.layer_norm(BF16, rows=(2 * programs * tile_rows + 5,)))


def test_epsilon_of_zero():
    check(cases.rms_norm(FP32, eps=0.0))


def test_epsilon_governs_small_rows():
    check(cases.rms_norm(FP32, eps=1e-2).changing(x=lambda x: x * torch.arange(3, device=DEVICE)[:, None, None] / 50))


@pytest.mark.parametrize("build", [cases.rms_norm, cases.layer_norm])
def test_fp16_values_whose_squares_overflow(build):
    check(build(FP16).changing(x=lambda x: x * 2000))


def test_per_head_norm_keeps_the_order_in_memory():
    case = cases.rms_norm(BF16, rows=(2, 5, 3)).changing(x=lambda x: x.transpose(1, 2))
    check(case)
    inputs = case.inputs()
    assert case.ours(**inputs).stride() == inputs["x"].stride()


def test_copied_operands_may_change_before_backward(launches):
    norm = norms.Norm(NormVariant(), cases.EPS, BF16)
    case = cases.rms_norm(BF16)
    x, weight = case.leaves(case.inputs()).values()
    seed, changed = torch.randn_like(x), [x.clone(), weight.clone()]
    y = norms.run(norm, *changed, copies=norms.Copies(x=True, weight=True))
    torch._foreach_zero_([tensor.detach() for tensor in changed])
    found = torch.autograd.grad(y, (x, weight), seed)
    assert launches == ["norm_forward", "norm_backward", "_add_up"]
    assert_same_bits(found, torch.autograd.grad(norms.run(norm, x, weight), (x, weight), seed))


@pytest.mark.parametrize("build", [cases.gated_norm, cases.residual_norm])
def test_a_second_input_is_refused_for_wide_rows(build):
    case = build(BF16, rows=(1,), width=WIDER_THAN_A_BLOCK)
    with pytest.raises(runtime.Unsupported, match="rows of up to"):
        case.ours(**case.inputs())


def test_bad_arguments_are_named():
    x = normal(2, 8)
    with pytest.raises(ValueError, match=r"weight has shape \(7,\)"):
        kernels.rms_norm(x, normal(7))
    with pytest.raises(ValueError, match=r"bias has shape \(1, 8\)"):
        kernels.layer_norm(x, None, normal(1, 8))
    with pytest.raises(ValueError, match="3 group"):
        kernels.rms_norm(x, variant=NormVariant(groups=3))
    with pytest.raises(ValueError, match="needs a gate"):
        kernels.rms_norm(x, variant=NormVariant(gate_function="silu"))
