"""The row statistics from which log-probabilities, entropy and z-loss are built."""

import pytest
import torch
import torch.nn.functional as F

from liger_autopatch.ops.loss import launchers as losses
from liger_autopatch.ops.loss import softmax_kernel as softmax_rows
from liger_autopatch.ops.loss import statistics as operation
from liger_autopatch.ops.loss.launchers import Dense, Head, Logits, Term
from liger_autopatch.ops.loss.softmax_kernel import Transform
from tests.ops.accuracy import Case, check
from tests.ops.loss.cases import HIDDEN, VOCABULARY, head_inputs
from tests.ops.tensors import BF16, FP32, each_dtype, fp32_and_bf16, integers, normal
from tests.support.compare import DEVICE

ROWS = 33
QUANTITIES = ["log-probability", "logsumexp", "total", "entropy"]


def _quantities(found):
    return (
        found.picked - found.peak - found.log_sum,
        found.peak + found.log_sum,
        found.total,
        found.log_sum - found.expected,
    )


def statistics(operands, transform=None, rows=None):
    """`operands` draws the logits, or a head's tensors."""
    transform = transform or Transform()

    def described(logits=None, hidden=None, weight=None, bias=None, low_rank=None, lora_b=None):
        terms = (Term(hidden, weight),) + (() if low_rank is None else (Term(low_rank, lora_b),))
        return Logits(Head(bias, terms) if logits is None else Dense(logits), transform, rows)

    def ours(target, **tensors):
        logits = described(**tensors)
        return _quantities(operation.run(logits, logits.operands, target))

    def stock(target, logits=None, hidden=None, weight=None, bias=None, low_rank=None, lora_b=None):
        z = F.linear(hidden, weight, bias) if logits is None else logits
        z = z if low_rank is None else z + F.linear(low_rank, lora_b)
        z = (z if rows is None else z[rows]).float() * transform.scale
        z = z if transform.cap is None else z.tanh() * transform.cap
        log_p = z.log_softmax(-1)
        return log_p.gather(-1, target[:, None])[:, 0], z.logsumexp(-1), z.sum(-1), -(log_p.exp() * log_p).sum(-1)

    def reference(target, **tensors):
        return _quantities(operation.reference(described(**tensors), target))

    return Case(
        lambda: operands() | {"target": integers(VOCABULARY, ROWS if rows is None else len(rows))},
        ours,
        stock,
        reference,
        forward=["_softmax_rows"],
        backward=["_softmax_rows"],
    )


def dense(dtype, width=VOCABULARY):
    return lambda: {"logits": normal(ROWS, width, dtype=dtype, deviation=3)}


def head(dtype):
    return lambda: head_inputs(dtype, (ROWS,), has_bias=True)


@each_dtype
@pytest.mark.parametrize("operands", [dense, head])
def test_all_statistics_together(operands, dtype):
    check(statistics(operands(dtype)))


@pytest.mark.parametrize("quantity", QUANTITIES)
def test_each_statistic_alone(quantity):
    check(statistics(head(BF16)), unused=[index for index, name in enumerate(QUANTITIES) if name != quantity])


@fp32_and_bf16
def test_temperature_and_soft_cap(dtype):
    check(statistics(head(dtype), Transform(0.3, 4.0)))


def test_rows_of_several_blocks():
    width = 2 * softmax_rows.tiling(2**20, False)[1] + 3
    case = statistics(dense(FP32, width))
    rising = torch.linspace(0, 9, width, device=DEVICE)
    check(case.changing(logits=lambda logits: logits[:3] + rising, target=lambda target: target[:3]))


def test_chosen_rows_of_dense_logits():
    check(statistics(dense(BF16), rows=torch.tensor([30, 2, 3, 17], device=DEVICE)))


def test_chosen_rows_of_a_head_may_repeat(monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_BYTES", 2 * VOCABULARY * BF16.itemsize)
    check(statistics(head(BF16), rows=torch.tensor([30, 2, 2, 17, 30], device=DEVICE)))


def test_a_head_with_an_adapter():
    def operands():
        adapter = {"low_rank": normal(ROWS, 8, dtype=BF16), "lora_b": normal(VOCABULARY, 8, dtype=BF16) / HIDDEN**0.5}
        return head(BF16)() | adapter

    check(statistics(operands))
