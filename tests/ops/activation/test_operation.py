import dataclasses

import pytest
import torch

from liger_autopatch import kernels
from liger_autopatch.ops.activation import kernels as activations
from liger_autopatch.ops.activation.functions import FUNCTIONS
from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking
from tests.ops.accuracy import assert_same_bits, check, check_without_kernels
from tests.ops.activation import cases
from tests.ops.tensors import BF16, FP16, FP32, each_dtype, fp32_and_bf16, normal

PACKED = [GatePacking.GATE_FIRST, GatePacking.UP_FIRST, GatePacking.INTERLEAVED]


@each_dtype
@pytest.mark.parametrize("function", cases.GATED)
def test_swiglu_and_geglu(function, dtype):
    check(cases.gated(dtype, function=function))


@each_dtype
@pytest.mark.parametrize("function", FUNCTIONS)
def test_ungated(function, dtype):
    check(cases.ungated(dtype, function=function))


@fp32_and_bf16
@pytest.mark.parametrize("packing", PACKED, ids=lambda packing: packing.value)
def test_packings(packing, dtype):
    check(cases.of_variant(dtype, ActivationVariant("silu", packing)))


@each_dtype
def test_clamps_slope_and_offset(dtype):
    check(cases.of_variant(dtype, cases.CLAMPED))


@pytest.mark.parametrize("packing", [GatePacking.SEPARATE, GatePacking.INTERLEAVED], ids=lambda packing: packing.value)
def test_values_exactly_on_a_limit_pass_their_gradient(packing):
    case = cases.of_variant(BF16, dataclasses.replace(cases.CLAMPED, packing=packing))
    check(case.laid_out(lambda x: (x * 4).round() / 4))


def test_a_clamp_keeps_nan():
    check(cases.of_variant(BF16, cases.CLAMPED).laid_out(lambda x: x.masked_fill(x > 4, torch.nan)))


@pytest.mark.parametrize("function", ["relu", "relu2"])
def test_zero_has_no_gradient(function):
    check(cases.ungated(BF16, function=function).laid_out(torch.round))


@pytest.mark.parametrize("function", cases.GATED)
@pytest.mark.parametrize("dtype", [FP32, FP16], ids=["fp32", "fp16"])
def test_saturated_gates_stay_finite(function, dtype):
    check(cases.gated(dtype, function=function).changing(gate=lambda gate: gate * 100))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_large_inputs_stay_finite(function):
    check(cases.ungated(FP32, function=function).changing(gate=lambda gate: gate * 100))


@pytest.mark.parametrize("width", [1, 37, activations.TILE + 200])
def test_widths(width):
    check(cases.gated(BF16, rows=(5,), width=width))


def test_halves_of_one_projection():
    case = cases.of_variant(BF16, ActivationVariant("silu", GatePacking.GATE_FIRST))
    check(case.but(ours=lambda gate: kernels.swiglu(*gate.chunk(2, dim=-1))))


def test_gate_and_up_of_different_dtypes():
    check(cases.gated(BF16).changing(up=torch.Tensor.float))


def test_shapes_that_broadcast_take_the_reference():
    check_without_kernels(cases.gated(BF16).changing(up=lambda up: up[:1]))


def test_backward_rebuilds_the_output_over_its_gradient(launches):
    variant = ActivationVariant()
    gate, up, grad = (normal(33, cases.WIDTH, dtype=BF16) for _ in range(3))
    expected = activations.backward(variant, gate, up, grad)
    assert_same_bits(activations.backward(variant, gate, up, grad, rebuild_y=True), expected)
    assert_same_bits(grad, activations.forward(variant, gate, up, BF16))
    assert launches == ["_activation"] * 3


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="unknown activation 'no_such_name'"):
        kernels.activation(normal(2), "no_such_name")
    with pytest.raises(ValueError, match="approximate is 'fast'"):
        kernels.geglu(normal(2), normal(2), "fast")


@pytest.mark.parametrize("function", ["relu", "relu2"])
def test_relu_stops_an_infinite_gradient(function):
    check(cases.ungated(FP16, function=function), seed_layout=lambda seed: seed.masked_fill(seed > 2, torch.inf))
