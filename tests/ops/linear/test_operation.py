import pytest
import torch

from liger_autopatch import kernels
from liger_autopatch.core import runtime
from liger_autopatch.kernels import NormVariant
from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking
from liger_autopatch.ops.linear import operation as projections
from liger_autopatch.ops.linear.operation import NormSource, Projection
from liger_autopatch.ops.norm import operation as norms
from tests.ops.accuracy import Case, check, check_without_kernels
from tests.ops.linear import cases
from tests.ops.norm import cases as norm_cases
from tests.ops.tensors import BF16, FP16, FP32, each_dtype, normal

half_precision = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


@each_dtype
@pytest.mark.parametrize("has_bias", [False, True])
def test_lora(has_bias, dtype):
    check(cases.lora(dtype, has_bias=has_bias))


def test_fp32_adapters_over_a_frozen_bf16_base():
    check(cases.lora(BF16, adapter_dtype=FP32).freezing("weight"))


def test_fp32_adapters_whose_sums_are_split():
    check(cases.lora(BF16, adapter_dtype=FP32, rows=(2, 300), width=1040).freezing("weight"))


def test_fp32_adapters_over_fp16_stay_finite_where_stock_does():
    case = cases.lora(FP16, adapter_dtype=FP32).freezing("weight")
    check_without_kernels(case.changing(x=lambda x: x * 3000, lora_a=lambda a: a * 20, lora_b=lambda b: b * 1e-3))


@pytest.mark.parametrize("rank", [1, 72])
def test_ranks(rank):
    check(cases.lora(BF16, adapter_dtype=FP32, rank=rank).freezing("weight"))


def test_more_rows_than_a_block_of_the_low_rank_matmul():
    check(cases.lora(BF16, rows=(300,), adapter_dtype=FP32).freezing("weight"))


def test_a_new_adapter_leaves_the_output_alone():
    check(cases.lora(BF16, adapter_dtype=FP32).changing(lora_b=torch.zeros_like))


def test_a_single_vector():
    check(cases.lora(BF16, rows=()))


@half_precision
def test_autocast_over_fp32_weights(dtype):
    check(cases.lora(FP32, has_bias=True).but(autocast=dtype))


def test_autocast_over_a_bf16_base_with_fp32_adapters():
    case = cases.lora(BF16).changing(lora_a=lambda a: normal(*a.shape) / 9, lora_b=lambda b: normal(*b.shape) / 9)
    check(case.freezing("weight").but(autocast=BF16))


def shared_input(dtype, adapter_dtype=None, norm=None):
    """Three layers of different widths; the first has a bias and the middle one no adapter."""
    options = {"q": (adapter_dtype, True, 80), "k": (None, False, 32), "v": (adapter_dtype, False, 48)}

    def inputs():
        tensors = {"x": normal(*cases.ROWS, cases.WIDTH, dtype=dtype)}
        for name, (adapter, has_bias, out) in options.items():
            layer = cases.layer_inputs(dtype, adapter, has_bias, out=out)
            tensors |= {f"{name}_{field}": x for field, x in layer.items()}
        return tensors | ({} if norm is None else {"scale": normal(cases.WIDTH, dtype=dtype, mean=1)})

    def layers(tensors):
        return [{key[2:]: x for key, x in tensors.items() if key[0] == name} for name in options]

    def ours(x, scale=None, **tensors):
        source = None if norm is None else NormSource(norm, x, scale, None)
        x = x if norm is None else norms.run(norm, x, scale)
        return projections.run(x, [Projection(**layer, scale=cases.SCALE) for layer in layers(tensors)], source)

    def spelled(apply_norm, apply_layer):
        def function(x, scale=None, **tensors):
            x = x if norm is None else apply_norm(x, scale)
            return [apply_layer(x, **layer) for layer in layers(tensors)]

        return function

    stock = spelled(norm_cases.FORMULAS["cast then weight"][1], cases.stock_layer)
    reference = spelled(lambda x, scale: norms.reference(norm_cases.exact(norm.variant), x, scale), cases.exact_layer)
    return Case(inputs, ours, stock, reference, node=cases.NODE)


@each_dtype
@pytest.mark.parametrize("has_adapters", [False, True])
def test_layers_that_share_an_input(has_adapters, dtype):
    check(shared_input(dtype, dtype if has_adapters else None))


def test_shared_input_with_fp32_adapters():
    check(shared_input(BF16, FP32).freezing("q_weight", "k_weight", "v_weight").but(forward=["_low_rank_gemm"]))


def test_shared_input_under_autocast():
    check(shared_input(FP32, FP32).but(autocast=BF16))


@pytest.mark.parametrize("unused", [[0], [1], [0, 2]], ids=str)
def test_shared_input_with_outputs_unused(unused):
    check(shared_input(BF16, BF16), unused=unused)


def test_a_frozen_layer_of_a_frozen_input_needs_no_gradient():
    case = shared_input(BF16, BF16).freezing("x", "k_weight")
    check(case)
    assert [y.requires_grad for y in case.ours(**case.leaves(case.inputs()))] == [True, False, True]


@pytest.mark.parametrize(("dtype", "autocast"), [(FP32, None), (BF16, None), (FP32, BF16)], ids=str)
def test_input_rebuilt_from_its_norm(dtype, autocast):
    case = shared_input(dtype, dtype, norms.Norm(NormVariant(), norm_cases.EPS, dtype))
    check(case.but(autocast=autocast, backward=["norm_forward", "norm_backward"]))


def saved_shaped_like(name, case):
    leaves, saved = case.leaves(case.inputs()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        case.ours(**leaves)
    names = {x.data_ptr(): name for name, x in leaves.items()}
    return {names.get(x.data_ptr(), "another") for x in saved if x.numel() == leaves[name].numel()}


def test_what_can_be_rebuilt_is_not_saved():
    assert saved_shaped_like("x", shared_input(BF16, BF16, norms.Norm(NormVariant(), norm_cases.EPS, BF16))) == {"x"}
    assert saved_shaped_like("gate", cases.gated_projection(BF16)) == {"gate", "up"}


def test_frozen_layers_do_not_save_their_input():
    assert not saved_shaped_like("x", shared_input(BF16).freezing("q_weight", "k_weight", "v_weight"))


@each_dtype
def test_projection_of_a_gated_activation(dtype):
    check(cases.gated_projection(dtype, has_bias=True))


@pytest.mark.parametrize("packing", [GatePacking.GATE_FIRST, GatePacking.UNGATED], ids=lambda packing: packing.value)
def test_gated_projection_with_an_adapter(packing):
    case = cases.gated_projection(BF16, variant=ActivationVariant("silu", packing), adapter_dtype=FP32)
    check(case.freezing("weight"))


def test_gated_projection_under_autocast():
    check(cases.gated_projection(BF16).changing(weight=lambda x: normal(*x.shape) / 9).but(autocast=BF16))


@pytest.mark.parametrize("frozen", [(), ("x",), ("base",)], ids=str)
def test_adapter_added_to_any_base_layer(frozen):
    def inputs():
        layer = cases.layer_inputs(BF16, FP32)
        tensors = {
            "base": normal(*cases.ROWS, cases.OUT, dtype=BF16),
            "x": normal(*cases.ROWS, cases.WIDTH, dtype=BF16),
        }
        return tensors | {name: layer[name] for name in ("lora_a", "lora_b")}

    def ours(base, x, **adapter):
        return projections.add_adapter(base, x, Projection(None, **adapter, scale=cases.SCALE))

    def reference(base, x, **adapter):
        return projections.reference(x, Projection(None, **adapter).layer, cases.SCALE, base)

    check(Case(inputs, ours, cases.stock_adapter, reference, ["_low_rank_gemm"], ["_low_rank_gemm"], frozen))


def test_layers_that_do_not_fit_are_refused():
    x, weight, lora_a, lora_b = normal(2, 8), normal(4, 8), normal(3, 8), normal(4, 3)
    with pytest.raises(ValueError, match=r"\(4, 8\), \(3, 8\), \(3, 4\)"):
        kernels.lora(x, weight, lora_a, lora_b.t(), 1.0)
    with pytest.raises(runtime.Unsupported, match="does not fit 7 values"):
        projections.run(x[:, 1:], [Projection(weight)])
    with pytest.raises(runtime.Unsupported, match="bfloat16 weight"):
        projections.run(x, [Projection(weight.bfloat16())])


def test_adapters_of_different_scales_cannot_share_a_matmul():
    layer = Projection(normal(4, 8), None, normal(3, 8), normal(4, 3))
    with pytest.raises(runtime.Unsupported, match="scale"):
        projections.run(normal(2, 8), [layer, layer._replace(scale=2.0)])
