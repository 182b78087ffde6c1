import pytest
import torch

from liger_autopatch import kernels
from liger_autopatch.ops.loss import launchers
from tests.ops.accuracy import check
from tests.ops.loss.cases import HIDDEN, VOCABULARY, fused_loss
from tests.ops.tensors import BF16, FP16, FP32, each_dtype, fp32_and_bf16, integers, normal, uniform


@pytest.fixture
def chunk_rows(monkeypatch):
    def limit(rows, dtype, width=VOCABULARY):
        monkeypatch.setattr(launchers, "CHUNK_BYTES", rows * width * dtype.itemsize)

    return limit


@each_dtype
def test_bias_and_scale(dtype):
    check(fused_loss(dtype, has_bias=True, scale=0.4))


@each_dtype
@pytest.mark.parametrize("softcap", [2.0, 30.0])
def test_soft_capping(softcap, dtype):
    check(fused_loss(dtype, softcap=softcap, scale=1.5))


def test_every_option_at_once():
    check(fused_loss(BF16, has_bias=True, scale=0.4, softcap=5.0, label_smoothing=0.2, reduction="sum"))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
def test_autocast_over_an_fp32_head(dtype):
    case = fused_loss(dtype, has_bias=True).changing(weight=lambda x: normal(*x.shape) / 3, bias=torch.Tensor.float)
    check(case.but(autocast=dtype))


def test_autocast_over_fp32_hidden_states():
    check(fused_loss(FP32).but(autocast=BF16))


def test_a_bias_of_minus_infinity_masks_a_token():
    case = fused_loss(BF16, has_bias=True, ignored=0)
    check(case.changing(bias=lambda bias: torch.cat([bias[:9] - torch.inf, bias[9:]]), target=lambda t: t.clamp(9)))


@each_dtype
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_uneven_chunks_with_ignored_rows(reduction, dtype, chunk_rows):
    chunk_rows(7, dtype)
    check(fused_loss(dtype, has_bias=True, reduction=reduction))


@pytest.mark.parametrize("chunks", [launchers.NARROW_CHUNKS, 64])
def test_the_weight_gradient_stays_accurate_over_many_chunks(chunks, chunk_rows, launches):
    chunk_rows(8, BF16)
    check(fused_loss(BF16, rows=(8 * chunks,), ignored=0), seed_layout=uniform)
    assert launches.index("_rescale") == chunks


def test_a_scaled_loss_stays_accurate_at_the_most_chunks_summed_in_bf16(chunk_rows):
    chunk_rows(8, BF16)
    check(fused_loss(BF16, rows=(8 * launchers.NARROW_CHUNKS,), ignored=0), seed_layout=lambda one: one * 0 + 0.37)


def test_ignored_rows_are_not_computed(chunk_rows, launches):
    chunk_rows(4, BF16)
    case = fused_loss(BF16, ignored=1)
    case.ours(**case.inputs())
    assert launches == ["_softmax_rows"]


@pytest.mark.parametrize("ignored", [0.3, 1])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])
def test_an_overflow_in_an_ignored_row_reaches_the_gradients_and_not_the_loss(launches, dtype, ignored):
    case = fused_loss(dtype, ignored=ignored, has_bias=True)
    inputs = case.inputs()
    inputs["hidden"][2, 3, 4], inputs["target"][2, 3] = torch.inf, -100

    def nans(function):
        leaves = case.leaves(inputs)
        loss = function(**leaves)
        loss.backward()
        return [x.isnan() for x in (loss, *[leaves[name].grad for name in ("hidden", "weight", "bias")])]

    expected = nans(case.stock)
    assert not expected[0] and expected[2].all()
    torch.testing.assert_close(nans(case.ours), expected)
    assert "_softmax_rows" in launches


@fp32_and_bf16
def test_a_head_tied_to_the_embedding(dtype):
    case, ids = fused_loss(dtype), integers(VOCABULARY, 3, 11)

    def tied(function):
        return lambda hidden, weight, target: function(hidden=hidden + weight[ids], weight=weight, target=target)

    check(case.wrapped(tied))


def test_a_frozen_head_gets_no_gradient_buffer(launches):
    case = fused_loss(BF16).freezing("weight")
    leaves = case.leaves(case.inputs())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        case.ours(**leaves)
    assert {x.data_ptr() for x in saved if x.shape == (VOCABULARY, HIDDEN)} == {leaves["weight"].data_ptr()}
    assert launches == ["_softmax_rows"]


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [True, False], ids=["training", "evaluation"])
def test_memory_is_bounded_by_the_chunk(trains, chunk_rows, launches):
    chunk_rows(2**13, BF16)
    case = fused_loss(BF16, rows=(2**18,), ignored=0)
    leaves = case.leaves(case.inputs())
    with torch.set_grad_enabled(trains):
        case.ours(**leaves)  # cuBLAS takes its workspace
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        case.ours(**leaves)
    gradient = leaves["hidden"].nbytes * trains
    assert torch.cuda.max_memory_allocated() - before < gradient + 2**18 * VOCABULARY * BF16.itemsize / 4
    assert len(launches) == 64


def test_bad_arguments_are_named():
    hidden, weight, target = normal(4, 8), normal(10, 8), integers(10, 4)
    with pytest.raises(ValueError, match=r"weight \(8, 10\)"):
        kernels.fused_linear_cross_entropy(hidden, weight.t(), target)
    with pytest.raises(ValueError, match="or its bias does not fit"):
        kernels.fused_linear_cross_entropy(hidden, weight, target, normal(9))
    with pytest.raises(ValueError, match=r"bfloat16 and the head torch\.float32"):
        kernels.fused_linear_cross_entropy(hidden.bfloat16(), weight, target)
    with pytest.raises(ValueError, match="softcap is 0"):
        kernels.fused_linear_cross_entropy(hidden, weight, target, softcap=0)
