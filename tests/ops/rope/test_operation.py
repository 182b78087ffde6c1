import pytest
import torch

from liger_autopatch import kernels
from liger_autopatch.kernels import RopeVariant
from liger_autopatch.ops.rope import operation as rotary
from tests.ops.accuracy import check, check_without_kernels
from tests.ops.rope.cases import ROWS, STYLES, rope
from tests.ops.tensors import BF16, FP32, each_dtype, fp32_and_bf16, normal, transposed


@each_dtype
def test_rope_with_positions_that_differ_by_row_and_fewer_key_heads(dtype):
    check(rope(dtype))


@fp32_and_bf16
@pytest.mark.parametrize("style", ["backwards", "interleaved", "entry per pair", "interleaved to halves"])
def test_styles(style, dtype):
    check(rope(dtype, style=style))


@pytest.mark.parametrize("style", ["halves", "interleaved", "tail"])
def test_partial_rotation(style):
    check(rope(BF16, style=style, rotated=20))


@pytest.mark.parametrize("unsqueeze_dim", [1, 2])
@pytest.mark.parametrize("table_rows", [ROWS, (1, ROWS[1])], ids=["a table a row", "one table"])
def test_either_head_axis(table_rows, unsqueeze_dim):
    check(rope(BF16, table_rows=table_rows, unsqueeze_dim=unsqueeze_dim))


@pytest.mark.parametrize("unsqueeze_dim", [1, 2])
@pytest.mark.parametrize("length", [1, 6], ids=["one position", "as many positions as heads"])
def test_lengths_that_make_the_axes_ambiguous(length, unsqueeze_dim):
    check(rope(BF16, rows=(2, length), unsqueeze_dim=unsqueeze_dim))


@pytest.mark.parametrize("heads", [(1, 1), (40, 1), (2, 6)], ids=str)
def test_head_counts(heads):
    check(rope(BF16, heads=heads))


def test_unbatched_fp32_queries_of_a_vision_tower():
    check(rope(FP32, rows=(13,), unsqueeze_dim=-2))


def test_fp32_tables_widen_the_result():
    check(rope(BF16, table_dtype=FP32))


def test_tables_with_strides_of_their_own():
    check(rope(BF16).changing(sin=transposed))


def test_one_tensor_cast_back_to_its_dtype():
    case = rope(BF16, table_dtype=FP32)
    rotation = rotary.Rotation(RopeVariant(), (BF16,), contiguous=True)

    def ours(q, k, cos, sin):
        y, nothing = rotary.run(rotation, q, None, cos[:, None], sin[:, None])
        assert nothing is None and y.is_contiguous()
        return y

    def stock(q, k, cos, sin):
        return STYLES["halves"][1](q.float(), cos[:, None], sin[:, None]).to(q.dtype)

    check(case.but(ours=ours, stock=stock, reference=lambda **tensors: case.reference(**tensors)[0]))


@pytest.mark.parametrize("unused", [0, 1], ids=["queries", "keys"])
def test_one_result_unused(unused):
    check(rope(BF16), unused=[unused])


@fp32_and_bf16
def test_tables_that_need_gradients_take_the_reference(dtype):
    check_without_kernels(rope(dtype).but(frozen=()))


def test_transposed_inputs_and_their_gradients_are_not_copied(launches):
    case = rope(BF16)
    leaves = case.leaves(case.inputs())
    inputs, outputs = (leaves["q"], leaves["k"]), case.ours(**leaves)
    grads = torch.autograd.grad(outputs, inputs, [torch.ones_like(y).contiguous() for y in outputs])
    assert [x.stride() for x in inputs] == [y.stride() for y in outputs] == [grad.stride() for grad in grads]
    assert launches == ["_rope", "_rope"]


@pytest.mark.parametrize("width", [7, 10])
def test_tables_that_do_not_fit_a_head_are_refused(width):
    q, table = normal(1, 2, 3, 8), normal(1, 3, width)
    with pytest.raises(ValueError, match=f"rotate {width} values"):
        kernels.rope(q, q, table, table)


def test_tables_of_another_length_are_refused(launches):
    q, table = normal(1, 2, 3, 8), normal(1, 2, 8)
    with pytest.raises(RuntimeError, match="must match"):
        kernels.rope(q, q, table, table)
    assert not launches
