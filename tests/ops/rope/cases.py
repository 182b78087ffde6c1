import torch

from liger_autopatch import kernels
from liger_autopatch.kernels import RopeVariant
from liger_autopatch.ops.norm import operation as norms
from liger_autopatch.ops.rope import norm_rope as norm_rotary
from liger_autopatch.ops.rope import operation as rotary
from tests.ops.accuracy import Case
from tests.ops.norm.cases import EPS, FORMULAS, exact
from tests.ops.tensors import normal

ROWS, WIDTH, HEADS = (2, 7), 48, (6, 2)


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def _halves(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def _interleaved(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., 0::2]), dim=-1).flatten(-2) * sin


def _entry_per_pair(x, cos, sin):
    return _halves(x, torch.cat((cos, cos), dim=-1), torch.cat((sin, sin), dim=-1))


STYLES = {
    "halves": (RopeVariant(), _halves),
    "backwards": (RopeVariant(direction=-1), lambda x, cos, sin: x * cos - rotate_half(x) * sin),
    "interleaved": (RopeVariant(adjacent_in=True, adjacent_out=True), _interleaved),
    "entry per pair": (RopeVariant(entry_per_pair=True), _entry_per_pair),
    "interleaved to halves": (
        RopeVariant(adjacent_in=True, entry_per_pair=True),
        lambda x, cos, sin: _entry_per_pair(torch.cat((x[..., 0::2], x[..., 1::2]), dim=-1), cos, sin),
    ),
    "tail": (RopeVariant(rotates_tail=True), _halves),
}


def _inputs(dtype, rows, width, heads, table_shape, table_dtype=None, unsqueeze_dim=1):
    def draw():
        # Every entry has an angle of its own, so that reading another row's or the other half's shows.
        angles = normal(*table_shape, deviation=3)
        q, k = (normal(*rows, count, width, dtype=dtype) for count in heads)
        if unsqueeze_dim == 1:
            q, k = q.transpose(1, 2), k.transpose(1, 2)
        return {
            "q": q,
            "k": k,
            "cos": angles.cos().to(table_dtype or dtype),
            "sin": angles.sin().to(table_dtype or dtype),
        }

    return draw


def _on_both(function, unsqueeze_dim):
    return lambda q, k, cos, sin: [
        function(x, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)) for x in (q, k)
    ]


def rope(
    dtype, rows=ROWS, width=WIDTH, heads=HEADS, style="halves", rotated=None, table_rows=None, table_dtype=None,
    unsqueeze_dim=1,
):  # fmt: skip
    variant, turn = STYLES[style]
    rotated = rotated or width
    start = width - rotated if variant.rotates_tail else 0

    def stock(x, cos, sin):
        turned = turn(x[..., start : start + rotated], cos, sin)
        return torch.cat((x[..., :start], turned, x[..., start + rotated :]), dim=-1)

    table_shape = (*(table_rows or rows), rotated // (1 + variant.entry_per_pair))
    return Case(
        _inputs(dtype, rows, width, heads, table_shape, table_dtype, unsqueeze_dim),
        lambda q, k, cos, sin: kernels.rope(q, k, cos, sin, unsqueeze_dim, variant),
        _on_both(stock, unsqueeze_dim),
        _on_both(lambda *tensors: rotary.reference(variant, *tensors), unsqueeze_dim),
        forward=["_rope"],
        backward=["_rope"],
        frozen=["cos", "sin"],
    )


def norm_rope(
    dtype, rows=ROWS, width=WIDTH, heads=HEADS, formula="cast then weight", table_rows=None, wide=None, rotated=None
):
    """`wide` is the dtype of the weights and tables, where it is not that of the queries and keys."""
    variant, stock_norm = FORMULAS[formula]
    wide = wide or dtype
    tensors = _inputs(dtype, rows, width, heads, (*(table_rows or rows), rotated or width), wide)
    norm = norms.Norm(variant, EPS, wide if variant.round_first else dtype)

    def on_both(function):
        return lambda q, k, q_weight, k_weight, cos, sin: [
            function(x, weight, cos[:, None], sin[:, None]) for x, weight in ((q, q_weight), (k, k_weight))
        ]

    def stock(x, weight, cos, sin):
        start, kept = stock_norm(x, weight).tensor_split([cos.shape[-1]], -1)
        return torch.cat([_halves(start, cos, sin), kept], -1)

    def ours(q, k, q_weight, k_weight, cos, sin):
        return norm_rotary.run(norm, (wide, wide), q, k, q_weight, k_weight, cos[:, None], sin[:, None])

    return Case(
        lambda: tensors() | {name: normal(width, dtype=wide, mean=0.5) for name in ("q_weight", "k_weight")},
        ours,
        on_both(stock),
        on_both(lambda *tensors: norm_rotary.reference(exact(variant), *tensors)),
        forward=["_norm_rope"],
        backward=["_norm_rope"],
        frozen=["cos", "sin"],
    )
