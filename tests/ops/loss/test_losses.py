"""What `cross_entropy` and `fused_linear_cross_entropy` have in common."""

import pytest
import torch

from liger_autopatch.ops.loss import softmax_kernel as softmax_rows
from tests.ops.accuracy import check, check_without_kernels
from tests.ops.loss.cases import VOCABULARY, cross_entropy, fused_loss
from tests.ops.tensors import BF16, FP16, FP32, each_dtype, fp32_and_bf16, normal

pytestmark = pytest.mark.parametrize("loss", [cross_entropy, fused_loss])
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@each_dtype
@each_reduction
def test_reductions(loss, reduction, dtype):
    check(loss(dtype, reduction=reduction))


@each_dtype
def test_no_label_ignored(loss, dtype):
    check(loss(dtype, ignored=0))


def test_one_label_kept(loss):
    check(loss(BF16, ignored=1))


@each_reduction
def test_every_label_ignored_still_gives_gradients(loss, reduction):
    case = loss(BF16, reduction=reduction).changing(target=lambda target: torch.full_like(target, -100))
    check(case.but(forward=(), backward=()))


@pytest.mark.parametrize("ignore_index", [0, -1, VOCABULARY])
def test_another_ignore_index(loss, ignore_index):
    check(loss(BF16, ignore_index=ignore_index))


@fp32_and_bf16
@each_reduction
def test_label_smoothing(loss, reduction, dtype):
    check(loss(dtype, reduction=reduction, label_smoothing=0.1))


@fp32_and_bf16
@each_reduction
def test_class_weights(loss, reduction, dtype):
    check(loss(dtype, reduction=reduction, class_weights=True))


def test_class_weights_with_smoothing_take_the_reference(loss):
    check_without_kernels(loss(FP32, class_weights=True, label_smoothing=0.1))


def test_probabilities_as_targets_take_the_reference(loss):
    case = loss(FP32).changing(target=lambda target: normal(*target.shape, VOCABULARY).softmax(-1))
    check_without_kernels(case)


def test_int32_labels(loss):
    check(loss(BF16).changing(target=torch.Tensor.int))


@pytest.mark.gpu
def test_labels_on_another_device(loss):
    check(loss(BF16).changing(target=torch.Tensor.cpu))


@pytest.mark.parametrize("label", [VOCABULARY, -1, 2**32 + 5])
def test_a_label_outside_the_vocabulary_is_an_error(loss, label, monkeypatch):
    launch = softmax_rows.launch

    def never_astray(x, transform, targets, *others):
        assert 0 <= targets.min() <= targets.max() < VOCABULARY
        launch(x, transform, targets, *others)

    monkeypatch.setattr(softmax_rows, "launch", never_astray)
    case = loss(BF16)
    inputs = case.inputs()
    inputs["target"][1, 2] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        case.ours(**inputs)


def test_labels_of_another_shape_are_refused(loss):
    case = loss(BF16).changing(target=lambda target: target[:, 1:])
    with pytest.raises(ValueError, match=r"target has shape \(3, 10\)"):
        case.ours(**case.inputs())


@pytest.mark.parametrize(("option", "value"), [("reduction", "average"), ("label_smoothing", 1.5)])
def test_invalid_options_get_stocks_error(loss, option, value):
    case = loss(BF16, **{option: value})
    with pytest.raises((ValueError, RuntimeError), match=option):
        case.ours(**case.inputs())


@fp32_and_bf16
def test_vocabulary_wider_than_a_block(loss, dtype):
    block = softmax_rows.tiling(2**20, False)[1]
    check(loss(dtype, rows=(4,), width=2 * block + 3, ignored=0))


@each_reduction
def test_loss_changed_in_place(loss, reduction):
    case = loss(BF16, reduction=reduction)

    def halved(function):
        return lambda **tensors: function(**tensors).mul_(0.5)

    check(case.wrapped(halved))


def test_fp16_under_a_loss_scaler(loss):
    """Unscaled, the gradients of this many rows are below fp16's normal range."""
    check(loss(FP16, rows=(600,)), seed_layout=lambda seed: torch.full_like(seed, 2.0**16))


def test_a_loss_scale_that_overflows_shows_in_the_gradients(loss, launches):
    case = loss(FP16)
    leaves = case.leaves(case.inputs())
    (case.ours(**leaves) * 2.0**30).backward()
    assert not any(x.grad.isfinite().all() for x in leaves.values() if x.requires_grad)
    assert launches == ["_softmax_rows"] * 2
