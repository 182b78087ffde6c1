import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from liger_autopatch import kernels
from liger_autopatch.core.runtime import KernelError
from liger_autopatch.ops.loss import launchers as losses
from liger_autopatch.ops.loss import weighted
from tests.ops.accuracy import Case, check, check_without_kernels, gradients
from tests.ops.tensors import BF16, FP16, FP32, each_dtype
from tests.support.compare import DEVICE

TEACHER = ("teacher_hidden", "teacher_weight", "teacher_bias")
each_kind = pytest.mark.parametrize("kind", [{}, {"reverse": True}, {"beta": 0.3}], ids=["kl", "reverse", "jsd"])


def in_pytorch(student, teacher, temperature=1.0, reverse=False, beta=None, mask=None, reduction="mean"):
    wide = torch.promote_types(student.dtype, FP32)
    log_p, log_q = ((z.to(wide) / temperature).log_softmax(-1) for z in (student, teacher))

    def kl(a, b):
        return (a.exp() * (a - b).masked_fill(a == -math.inf, 0)).sum(-1)

    if beta is None:
        found = kl(log_p, log_q) if reverse else kl(log_q, log_p)
    else:
        log_m = torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
        found = beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)
    if reduction == "none":
        return found if mask is None else found * mask
    return getattr(found if mask is None else found[mask], reduction)()


def divergence(dtype, rows=(2, 5), width=131, spread=1.0, **options):
    def inputs():
        shapes = {"hidden": (*rows, 16), "weight": (width, 16), "bias": (width,)}
        shapes |= dict(zip(TEACHER, [(*rows, 24), (width, 24), (width,)], strict=True))
        return {name: (torch.randn(shape) * spread / 2).to(DEVICE, dtype) for name, shape in shapes.items()}

    def stock(hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias):
        return in_pytorch(
            F.linear(hidden, weight, bias), F.linear(teacher_hidden, teacher_weight, teacher_bias), **options
        )

    function = kernels.fused_linear_jsd if "beta" in options else kernels.fused_linear_kl_div
    is_late = dtype == FP16 or options.get("reduction") == "none"
    return Case(
        inputs, lambda **x: function(**x, **options), stock, stock, ["_divergence"], ["_divergence"] * is_late, TEACHER
    )


@each_kind
@each_dtype
def test_mean(dtype, kind):
    check(divergence(dtype, temperature=2.0, **kind))


@each_kind
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_masked_positions_in_several_chunks(reduction, kind):
    mask = torch.arange(10, device=DEVICE).view(2, 5) % 3 > 0
    with mock.patch.object(losses, "CHUNK_BYTES", 4 * 8 * 131):
        check(divergence(FP32, mask=mask, reduction=reduction, **kind))


@each_kind
def test_a_vocabulary_of_several_blocks(kind):
    check(divergence(BF16, rows=(2,), width=2 * 4096 + 3, reduction="none", **kind))


@each_kind
def test_confident_models(kind):
    check(divergence(FP32, spread=8.0, reduction="none", **kind))


@pytest.mark.parametrize("kind", [{}, {"beta": 0.5}], ids=["kl", "jsd"])
def test_tokens_that_the_teacher_rules_out(kind):
    banned = torch.arange(131, device=DEVICE) < 40
    check(divergence(FP32, **kind).changing(teacher_bias=lambda bias: bias.masked_fill(banned, -math.inf)))


def test_autocast_and_a_frozen_head():
    check(divergence(FP32).but(autocast=BF16).freezing("weight", "bias"))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_second_derivative(reduction):
    def twice(outputs, leaves, seeds):
        first = gradients(outputs, leaves, seeds, create_graph=True)["gradient of hidden"]
        return gradients([first], leaves, [torch.ones_like(first)])

    check(divergence(FP32, beta=0.5, reduction=reduction).but(backward=()), backward=twice)


def test_no_position_is_kept():
    check_without_kernels(divergence(FP32, mask=torch.zeros(2, 5, dtype=torch.bool, device=DEVICE), reduction="sum"))


def test_a_nan_reaches_the_result():
    inputs = divergence(BF16).inputs()
    inputs["teacher_hidden"][0, 0, 0] = math.nan
    assert kernels.fused_linear_kl_div(**inputs, reduction="none").isnan().sum() == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beta": 1}, "use fused_linear_kl_div"),
        ({"temperature": 0}, "temperature is 0"),
        ({"reduction": "batchmean"}, "reduction is 'batchmean'"),
        ({"mask": torch.ones(2, 5)}, "must be bool"),
        ({"teacher_hidden": torch.ones(3, 24, device=DEVICE)}, "they must be the same"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        kernels.fused_linear_jsd(**divergence(FP32).inputs() | changes)


def test_a_kernel_that_fails_in_backward_needs_no_operands(monkeypatch):
    def failing(*_):
        raise KernelError("a test")

    monkeypatch.setattr(weighted, "rescale", failing)
    with pytest.warns(UserWarning, match="using PyTorch for a backward pass"):
        check(divergence(FP32))
