"""The scans and the causal convolution, against their recurrences in fp64."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

from liger_autopatch import kernels
from liger_autopatch.core.validation.accuracy import TWO_TERMS
from liger_autopatch.ops.scan.chunked import launchers, tiling
from tests.ops.accuracy import check, check_without_kernels, listed, step, widened
from tests.ops.scan.cases import causal_conv, delta_rule, selective_scan, ssm_scan
from tests.ops.tensors import BF16, DTYPES, FP16, FP32, ON_GPU, fp32_and_bf16, normal, plain, transposed

chunked = pytest.mark.parametrize("build", [delta_rule, ssm_scan])
each_scan = pytest.mark.parametrize("build", [delta_rule, ssm_scan, selective_scan])
each_mixer = pytest.mark.parametrize("build", [delta_rule, ssm_scan, selective_scan, causal_conv])
slow = pytest.mark.slow


def longer_than_a_chunk(build, dtype):
    return 70 if build in (delta_rule, ssm_scan) and dtype != FP32 else 35 if build is causal_conv else 19


@chunked
@pytest.mark.parametrize(
    ("dtype", "length"), [(BF16, 31), (BF16, 32), (BF16, 33), (BF16, 64), (FP32, 16), (FP32, 33), (FP16, 65)]
)
def test_lengths_around_a_chunks_edge(build, dtype, length):
    check(build(dtype, rows=(1, length), heads=(1, 1), has_state=True))


@each_mixer
@fp32_and_bf16
def test_documents_with_an_initial_and_a_final_state(build, dtype):
    length = longer_than_a_chunk(build, dtype)
    check(build(dtype, rows=(2, length), has_state=True, starts=(1, 2, 16, length - 6, length - 2)))


@each_mixer
def test_a_document_is_a_row_of_its_own_and_a_state_carries_a_row_on(build):
    """This checks the reference, on which every other test relies."""
    case, carrying = build(FP32, rows=(1, 9), starts=(4,)), build(FP32, rows=(1, 9), has_state=True)
    inputs = widened(case.inputs())
    documents, state = inputs.pop("documents"), widened(carrying.inputs())["initial_state"]
    first, second = ({n: x[:, at] if x.ndim > 2 else x for n, x in inputs.items()} for at in (slice(4), slice(4, 9)))
    apart = torch.cat([listed(case.reference(**part))[0] for part in (first, second)], 1)
    torch.testing.assert_close(listed(case.reference(**inputs, documents=documents))[0], apart)
    start, middle = carrying.reference(**first, initial_state=state)
    end, final = carrying.reference(**second, initial_state=middle)
    torch.testing.assert_close(
        [*carrying.reference(**inputs, initial_state=state)], [torch.cat([start, end], 1), final]
    )


@each_scan
@fp32_and_bf16
@pytest.mark.parametrize("decay", [1e-5, 20])
def test_very_weak_and_very_strong_decay(build, dtype, decay):
    check(build(dtype, rows=(1, longer_than_a_chunk(build, dtype)), decay=decay, has_state=True))


def test_the_fp32_results_of_a_bf16_call_keep_two_terms_of_precision(launches):
    case = delta_rule(BF16, rows=(1, 70), heads=(1, 1), has_state=True)
    inputs = case.changing(log_decay=torch.Tensor.float, initial_state=torch.Tensor.float).inputs()
    function, seeds = functools.partial(kernels.delta_rule, return_state=True), [inputs["v"], inputs["initial_state"]]
    ours, exact = (step(case, function, given, seeds) for given in (inputs, widened(inputs)))
    for name in ("output 1", "gradient of log_decay", "gradient of initial_state"):
        assert ours[name].dtype == FP32 and (ours[name] - exact[name]).norm() < TWO_TERMS * exact[name].norm()
    assert "scan_backward" in launches


@fp32_and_bf16
@pytest.mark.parametrize("beta", [0.99, 1.9])
def test_repeated_keys(dtype, beta):
    """Any chunked form loses digits here that the recurrence keeps, so stock is transformers' own."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    def stock(q, k, v, log_decay, beta):
        return torch_chunk_gated_delta_rule(q, k, v, log_decay.float(), beta, use_qk_l2norm_in_kernel=True)[0]

    case = delta_rule(dtype, rows=(1, 70), heads=(1, 1), decay=1e-3).but(stock=stock)
    check(case.changing(k=lambda k: k[:, :1].expand_as(k), beta=lambda x: torch.full_like(x, beta)))


@chunked
@pytest.mark.parametrize(("key", "width"), [(64, 64), (128, 64), (256, 32), (24, 40)])
def test_head_sizes(build, key, width):
    check(build(BF16, rows=(1, 66), key=key, width=width, heads=(1, 1)))


@chunked
def test_heads_that_do_not_fill_the_tiles_of_wgmma(build, monkeypatch):
    """The interpreter can always run those tiles. A GPU gets them only if its ptxas assembles them correctly."""
    if not ON_GPU:
        monkeypatch.setattr(tiling, "has_sound_wgmma", lambda gpu: True)
        monkeypatch.setattr(launchers, "tiling_for", tiling.tiling_for.__wrapped__)
    check(build(BF16, rows=(1, 35), key=96, width=80, heads=(1, 1), has_state=True))


@chunked
@pytest.mark.parametrize("group", [3, 8])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_heads_that_share_their_keys_add_up_their_gradients(build, group, dtype):
    check(build(dtype, rows=(1, 35), key=48, heads=(2, 2 * group)))


@chunked
def test_square_tiles_of_values_and_tokens(build):
    """Here a matmul of one term by two has the same shapes as one of two by one, which a compiler can confuse."""
    check(build(BF16, rows=(1, 70), key=32, width=32, has_state=True))


@slow
@chunked
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("key", "width"), list(itertools.product((16, 32, 64, 128, 256), (16, 128))))
def test_every_tile_shape(build, dtype, key, width):
    """Some releases of ptxas miscompile such kernels on Hopper. `tiling.has_sound_wgmma` says which."""
    check(build(dtype, rows=(2, 150), key=key, width=width, heads=(2, 4), has_state=True, starts=(70,)))


@slow
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("key", [64, 128])
def test_the_tiles_that_wider_heads_give_up_for_wgmma(dtype, key):
    check(delta_rule(dtype, rows=(2, 150), key=key, width=32, heads=(2, 4), has_state=True, starts=(70,)))


@slow
@chunked
@pytest.mark.parametrize(("key", "group"), [(16, 5), (32, 6), (128, 8), (256, 8)])
def test_every_tile_shape_of_large_groups(build, key, group):
    """`scan_finish` has smaller tiles for more than four heads to a key."""
    check(build(BF16, rows=(1, 35), key=key, heads=(1, group)).but(backward=["scan_gradients", "scan_finish"]))


@slow
@each_mixer
@pytest.mark.parametrize("dtype", [pytest.param(FP32, marks=pytest.mark.gpu), BF16])
def test_32768_tokens(build, dtype):
    options = {} if build is causal_conv else {"decay": 1e-3}
    check(build(dtype, rows=(1, 32768), **options))


def test_the_delta_rule_without_its_norm_and_with_several_key_heads():
    check(delta_rule(BF16, heads=(2, 4), normalize=False, scale=0.7))


@fp32_and_bf16
def test_a_norm_without_an_epsilon_in_a_chunk_that_is_not_full(dtype):
    check(delta_rule(dtype, eps=0.0, has_state=True))


@slow
def test_key_heads_whose_offsets_overflow_int32():
    """The keys span 4 GiB, of which only their three heads are touched."""

    def spread(x):
        return x.new_empty_strided(x.shape, (0, x.shape[3], 2**30, 1)).copy_(x)

    check(delta_rule(BF16, heads=(3, 6)).changing(k=spread).but(backward=["scan_finish"]))


def test_mamba_2_with_groups_and_limits():
    check(ssm_scan(BF16, heads=(2, 4), dt_limit=(0.3, 1.1)))


@each_mixer
def test_only_the_final_state_is_used(build):
    check(build(BF16, has_state=True).but(backward=()), unused=[0])


@pytest.mark.parametrize(("taps", "dilation", "activation"), [(1, 1, None), (3, 1, None), (2, 3, "silu")])
def test_other_filters(taps, dilation, activation):
    check(causal_conv(BF16, taps=taps, dilation=dilation, activation=activation, starts=(3,)))


@pytest.mark.parametrize("starts", [(), (15, 16, 18, 63, 64, 65)])
@pytest.mark.parametrize("taps", [2, 4])
def test_the_convolution_across_its_runs_and_spans(starts, taps):
    check(causal_conv(BF16, rows=(1, 83), taps=taps, starts=starts))


@pytest.mark.parametrize(
    ("layout", "dilation", "span"), [(plain, 2, 64), (transposed, 1, 1024)], ids=["dilated", "channels first"]
)
def test_the_convolutions_other_tilings_across_their_spans(layout, dilation, span):
    case = causal_conv(BF16, rows=(2, span + 9), width=6, dilation=dilation, starts=(7, span // 8, span - 3, span + 5))
    check(case.changing(x=layout))


@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_a_convolution_that_trains_one_parameter(frozen):
    check(causal_conv(BF16).freezing(frozen))


@pytest.mark.parametrize("has_channels_last", [True, False])
def test_the_convolution_is_torchs_and_keeps_its_layout(has_channels_last, launches):
    x, weight, bias = normal(2, 20, 260), normal(20, 4), normal(20)
    x = transposed(x) if has_channels_last else x
    y = kernels.causal_conv(x, weight, bias)
    expected = F.conv1d(x.double(), weight.double()[:, None], bias.double(), padding=3, groups=20)[..., :260]
    torch.testing.assert_close(y, expected.float())
    assert y.stride() == x.stride() and launches == ["conv_forward"]
    continued = kernels.causal_conv(x[..., 9:], weight, bias, initial_state=x[..., 6:9])
    torch.testing.assert_close(continued, y[..., 9:])
    assert (continued.stride(1) == 1) == has_channels_last


@pytest.mark.parametrize(("build", "name"), [(delta_rule, "q"), (ssm_scan, "B")])
def test_operands_of_two_dtypes(build, name):
    check(build(BF16).changing(**{name: torch.Tensor.float}))


@pytest.mark.parametrize(("build", "name"), [(delta_rule, "beta"), (ssm_scan, "dt"), (causal_conv, "weight")])
def test_a_missing_tensor_is_named(build, name):
    case = build(FP32)
    with pytest.raises(TypeError, match=f"^{name} must be a tensor, not float"):
        case.ours(**case.inputs() | {name: 0.5})


def test_sizes_that_have_no_kernel():
    for case in (delta_rule(BF16, key=272), selective_scan(BF16, key=272), causal_conv(BF16, taps=9)):
        check_without_kernels(case)


@pytest.mark.parametrize(
    ("build", "name"),
    [(delta_rule, "beta"), (ssm_scan, "A"), (ssm_scan, "dt"), (selective_scan, "D"), (causal_conv, "bias")]
    + [(build, name) for build in (delta_rule, ssm_scan, causal_conv) for name in ("initial_state", "documents")],
)
def test_a_wrong_shape_is_named(build, name):
    case = build(FP32, has_state=True, starts=(3,))
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        case.ours(**case.changing(**{name: lambda x: x[..., :-1]}).inputs())
