import pytest

from liger_autopatch.core import runtime
from liger_autopatch.ops.norm.launchers import Norm
from liger_autopatch.ops.rope import norm_rope as operation
from liger_autopatch.ops.rope import norm_rope_kernels as norm_rotary
from tests.ops.accuracy import check
from tests.ops.norm.cases import EPS, FORMULAS
from tests.ops.rope.cases import ROWS, norm_rope
from tests.ops.tensors import BF16, FP32, each_dtype
from tests.support.compare import DEVICE


@each_dtype
def test_norm_then_rope(dtype):
    check(norm_rope(dtype))


@pytest.mark.parametrize("formula", ["weight in fp32", "one plus weight"])
def test_other_formulas(formula):
    check(norm_rope(BF16, formula=formula))


def test_fp32_weights_and_tables_as_under_autocast():
    check(norm_rope(BF16, wide=FP32))


@each_dtype
@pytest.mark.parametrize(("width", "rotated"), [(256, 64), (48, 10)])
def test_part_of_a_head_is_rotated(dtype, width, rotated):
    check(norm_rope(dtype, width=width, rotated=rotated))


@pytest.mark.parametrize("width", [48, 512])
def test_one_tensor(width):
    variant, both = FORMULAS["cast then weight"][0], norm_rope(BF16, width=width)

    def ours(q, k, q_weight, k_weight, cos, sin):
        norm, tables = Norm(variant, EPS, BF16), (cos[:, None], sin[:, None])
        return [operation.run(norm, (BF16,), x, None, w, None, *tables)[0] for x, w in ((q, q_weight), (k, k_weight))]

    check(both.but(ours=ours))


def test_one_table_for_the_batch():
    check(norm_rope(BF16, table_rows=(1, ROWS[1])))


def test_more_heads_than_a_tile_holds():
    check(norm_rope(BF16, width=128, heads=(20, 1)))


def test_more_tokens_than_the_programs_take_at_once():
    programs = runtime.describe_device(DEVICE).processors * norm_rotary.RESIDENT
    check(norm_rope(BF16, rows=(2, 2 * programs + 3)))


@pytest.mark.parametrize("unused", [0, 1], ids=["queries", "keys"])
def test_one_result_unused(unused):
    check(norm_rope(BF16).but(backward=()), unused=[unused])
