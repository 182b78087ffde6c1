"""When a loss waits for its labels, on a GPU's settings."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from liger_autopatch import kernels
from liger_autopatch.core import runtime
from liger_autopatch.ops.loss import labels
from tests.support.activation import deterministic
from tests.support.compare import DEVICE

ROWS, WIDTH, VOCABULARY = 40, 16, 50
BAD = pytest.raises(IndexError, match="Target 77 is out of bounds")


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch, _isolated):
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    monkeypatch.setattr(labels, "_full_batches", 0)
    monkeypatch.setattr(labels, "_unfinished", {})


@pytest.fixture
def waits(monkeypatch):
    """Gains an item whenever a loss waits for its labels before it starts."""
    found, kept_rows = [], labels.kept_rows
    monkeypatch.setattr(labels, "kept_rows", lambda *args: found.append(1) or kept_rows(*args))
    return found


def leaf(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


def targets(ignored=1, bad=False):
    found = torch.randint(VOCABULARY, (ROWS,), device=DEVICE)
    found[:ignored] = -100
    found[-1] = 77 if bad else 3
    return found


def assert_head_is_stocks(target, call=kernels.fused_linear_cross_entropy):
    inputs = leaf(ROWS, WIDTH), leaf(VOCABULARY, WIDTH)
    ours, stock = call(*inputs, target), F.cross_entropy(F.linear(*inputs), target)
    torch.testing.assert_close((ours, torch.autograd.grad(ours, inputs)), (stock, torch.autograd.grad(stock, inputs)))


def after_full_batches():
    for _ in range(labels.FULL_BATCHES):
        assert_head_is_stocks(targets())


def test_a_head_stops_waiting_while_nearly_every_row_has_a_label(waits, launches):
    after_full_batches()
    assert_head_is_stocks(targets())
    assert_head_is_stocks(targets(ignored=30))
    assert len(waits) == labels.FULL_BATCHES
    assert_head_is_stocks(targets(ignored=30))
    assert len(waits) == labels.FULL_BATCHES + 1 and "_softmax_rows" in launches


def test_under_deterministic_algorithms_earlier_batches_decide_nothing(waits):
    after_full_batches()
    with deterministic():
        assert_head_is_stocks(targets())
    assert len(waits) == labels.FULL_BATCHES + 1


def test_in_fp16_an_ignored_row_that_overflows_is_always_skipped(waits):
    after_full_batches()
    hidden, weight = leaf(ROWS, WIDTH).half(), leaf(VOCABULARY, WIDTH).half()
    hidden[0] = 3e4
    loss = kernels.fused_linear_cross_entropy(hidden, weight, targets())
    assert torch.autograd.grad(loss, weight)[0].isfinite().all() and len(waits) == labels.FULL_BATCHES + 1


def test_a_recomputation_skips_the_rows_that_its_first_run_did(launches):
    after_full_batches()
    loss = kernels.fused_linear_cross_entropy
    assert_head_is_stocks(targets(ignored=30), lambda *inputs: checkpoint(loss, *inputs, use_reentrant=False))
    assert "_softmax_rows" in launches


def test_a_head_that_does_not_wait_first_still_refuses_a_bad_label_in_forward():
    after_full_batches()
    with BAD:
        kernels.fused_linear_cross_entropy(leaf(ROWS, WIDTH), leaf(VOCABULARY, WIDTH), targets(bad=True))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_dense_logits_give_stocks_loss_and_leave_no_check_behind(reduction, launches):
    logits, target = leaf(ROWS, VOCABULARY), targets()
    ours, stock = (loss(logits, target, reduction=reduction) for loss in (kernels.cross_entropy, F.cross_entropy))
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss.sum(), logits)) for loss in (ours, stock)])
    assert "_softmax_rows" in launches and not labels._unfinished


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_dense_logits_with_a_bad_label_give_nan_and_then_raise_in_backward(reduction):
    loss = kernels.cross_entropy(leaf(ROWS, VOCABULARY), targets(bad=True), reduction=reduction)
    loss /= 4
    assert loss.isnan().all()
    with BAD:
        loss.sum().backward()
    kernels.cross_entropy(leaf(ROWS, VOCABULARY), targets()).backward()


def test_without_a_backward_pass_the_next_loss_raises():
    kernels.cross_entropy(leaf(ROWS, VOCABULARY), targets(bad=True))
    with pytest.raises(IndexError, match=r"Target 77 is out of bounds.* the previous loss"):
        kernels.cross_entropy(leaf(ROWS, VOCABULARY), targets())


def test_a_bad_label_raises_in_its_own_backward_and_not_in_another_thread():
    loss = kernels.cross_entropy(leaf(ROWS, VOCABULARY), targets(bad=True))
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: kernels.cross_entropy(leaf(ROWS, VOCABULARY), targets()).backward()).result()
    with BAD:
        loss.backward()
    assert not labels._unfinished


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_default_dtype_does_not_reach_the_loss(default, reduction, launches):
    logits, target = leaf(ROWS, VOCABULARY), targets()
    torch.set_default_dtype(default)
    try:
        ours, stock = (loss(logits, target, reduction=reduction) for loss in (kernels.cross_entropy, F.cross_entropy))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, logits)) for loss in (ours, stock)])
    assert "_softmax_rows" in launches


def test_without_gradients_the_loss_itself_raises():
    with torch.no_grad(), BAD:
        kernels.cross_entropy(leaf(ROWS, VOCABULARY), targets(bad=True))


def test_labels_that_change_before_backward_are_checked_as_they_were():
    target = targets()
    loss = kernels.cross_entropy(leaf(ROWS, VOCABULARY), target)
    target.fill_(77)
    loss.backward()
    assert loss.isfinite() and not labels._unfinished
