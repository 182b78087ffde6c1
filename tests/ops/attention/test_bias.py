"""Attention with a bias on its scores: T5's learned one, ALiBi, and one that is read from a flat row."""

import pytest
import torch

from liger_autopatch.core.runtime import Unsupported
from liger_autopatch.ops.attention import operation
from liger_autopatch.ops.attention.operation import Options
from tests.ops.accuracy import check
from tests.ops.attention.bias_cases import HEADS, LENGTH, biased, flat, heads_of
from tests.ops.attention.cases import causal, ranges_of
from tests.ops.tensors import BF16, FP32, ON_GPU, each_dtype, normal
from tests.support.compare import DEVICE


@each_dtype
def test_a_bias_that_all_rows_share(dtype):
    check(biased(dtype))


@pytest.mark.parametrize(
    "shape",
    [(2, HEADS, 1, LENGTH), (2, HEADS, LENGTH, LENGTH), (1, 1, LENGTH, LENGTH)],
    ids=["alibi", "for each row", "for all heads"],
)
def test_a_bias_is_broadcast(shape):
    check(biased(FP32, shape, mask=causal))


def test_cross_attention_with_a_cap_and_dropout():
    check(
        biased(FP32, (1, HEADS, LENGTH, 23), 23, lambda row, query, keys: (0, keys - 9 * row), softcap=2.0, dropout=0.3)
    )


@pytest.mark.parametrize("fill", [torch.finfo(FP32).min, -torch.inf])
def test_a_bias_may_hide_keys_itself(fill):
    hidden = torch.arange(LENGTH, device=DEVICE) % 3 == 1
    check(biased(FP32, mask=causal, edit=lambda bias: bias.masked_fill(hidden, fill)))


def test_a_query_whose_bias_absorbs_every_score_averages_the_values():
    q, k, v = (heads_of(FP32, 1, 9) for _ in range(3))
    bias = torch.full((1, 1, 9, 9), torch.finfo(FP32).min, device=DEVICE)
    out = operation.run(Options(0.3), q, k, v, ranges_of(lambda *_: (0, 9), 1, 9, 9, DEVICE), None, bias)
    torch.testing.assert_close(out, v.mean(2)[:, None].expand_as(out))


@pytest.mark.parametrize(("dtype", "options"), [(FP32, {"dropout": 0.2}), (BF16, {"spare": 7})])
def test_a_flat_row_reads_the_bias_at_its_columns_in_the_batch(dtype, options):
    check(flat(dtype, **options))


def test_every_run_gives_the_same_bits():
    case = flat(BF16, dropout=0.1)
    inputs = {name: x.requires_grad_() for name, x in case.inputs().items()}
    runs = [torch.autograd.grad(case.ours(**inputs).sum(), inputs["bias"])[0] for _ in range(20 if ON_GPU else 2)]
    assert runs[0].any() and all(torch.equal(run, runs[0]) for run in runs)


def test_a_bias_of_another_shape_is_refused():
    q, ranges = heads_of(FP32, 1, 9), ranges_of(causal, 1, 9, 9, DEVICE)
    with pytest.raises(Unsupported, match=r"a bias of shape \(1, 2, 9, 8\)"):
        operation.run(Options(0.3), q, q, q, ranges, None, normal(1, 2, 9, 8))
