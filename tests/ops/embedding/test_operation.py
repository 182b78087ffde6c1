import pytest
import torch
import torch.nn.functional as F

from liger_autopatch.ops.embedding import operation as embedding
from tests.ops.accuracy import Case, check, check_without_kernels, gradients
from tests.ops.tensors import BF16, each_dtype, integers, normal, sliced, transposed, uniform

VOCABULARY = 203


def tied(dtype, rows=(3, 11), width=96, padding=None, distinct=VOCABULARY):
    """The second output stands for the head: its gradient is a new tensor, as the fused loss's is."""

    def ours(ids, weight):
        looked_up, sink = embedding.run(ids, weight, padding)
        return looked_up, (sink + weight.detach()) * 2

    def stock(ids, weight):
        return F.embedding(ids, weight, padding), weight * 2

    def inputs():
        return {"ids": integers(distinct, *rows), "weight": normal(VOCABULARY, width, dtype=dtype)}

    return Case(inputs, ours, stock, stock, backward=["_add_runs"])


@each_dtype
@pytest.mark.parametrize("distinct", [VOCABULARY, 4, 1])
def test_lookups_add_into_the_heads_gradient(distinct, dtype):
    check(tied(dtype, distinct=distinct))


@pytest.mark.parametrize("padding", [0, 2, 3])
def test_the_padding_row_gets_only_the_heads_gradient(padding):
    check(tied(BF16, padding=padding, distinct=4))


@pytest.mark.parametrize("change", [torch.Tensor.int, transposed, sliced])
def test_kinds_of_ids(change):
    check(tied(BF16).changing(ids=change))


def test_one_token_of_an_odd_width_over_several_blocks():
    check(tied(BF16, rows=(1,), width=1101))


@pytest.mark.parametrize("layout", [transposed, uniform])
def test_gradients_with_other_strides(layout):
    check(tied(BF16).but(backward=()), seed_layout=layout)


@pytest.mark.parametrize("rows", [(0,), (VOCABULARY + 1,)], ids=["no tokens", "more tokens than rows"])
def test_token_counts_that_take_the_dense_gradient(rows):
    check_without_kernels(tied(BF16, rows=rows))


@pytest.mark.parametrize("unused", [0, 1], ids=["lookup", "head"])
def test_one_use_without_a_gradient(unused):
    check(tied(BF16).but(backward=()), unused=[unused])


def test_backward_twice():
    def twice(*arguments):
        gradients(*arguments, retain_graph=True)
        return gradients(*arguments)

    check(tied(BF16), backward=twice)


def test_the_sink_takes_no_memory():
    _, sink = embedding.run(integers(VOCABULARY, 2), normal(VOCABULARY, 96).requires_grad_(), None)
    assert sink.requires_grad and sink.untyped_storage().nbytes() == sink.element_size()
