import pytest

from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking
from tests.ops.accuracy import check
from tests.ops.mlp.cases import whole_mlp
from tests.ops.tensors import BF16, FP32, each_dtype


@each_dtype
def test_gated_mlp_with_biases(dtype):
    check(whole_mlp(dtype, has_bias=True))


@pytest.mark.parametrize("packing", [GatePacking.GATE_FIRST, GatePacking.UNGATED], ids=lambda packing: packing.value)
def test_one_first_layer(packing):
    check(whole_mlp(BF16, variant=ActivationVariant("silu", packing)))


@pytest.mark.parametrize("adapter_dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_adapters_over_frozen_layers(adapter_dtype):
    check(whole_mlp(BF16, adapter_dtype=adapter_dtype).freezing("gate_weight", "up_weight", "down_weight"))


@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, None), (FP32, BF16)], ids=["bf16", "autocast"])
def test_input_rebuilt_from_its_norm(dtype, autocast):
    check(whole_mlp(dtype, is_normed=True).but(autocast=autocast, backward=["norm_forward", "_activation"]))
