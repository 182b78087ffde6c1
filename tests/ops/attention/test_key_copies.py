"""Attention on a flat row whose documents continue shared prefixes."""

import numpy as np
import torch
import torch.nn.functional as F

from liger_autopatch.batch.layout import KeyCopies, KeyRanges
from liger_autopatch.batch.structure import Structure
from liger_autopatch.ops.attention import key_copies, operation
from liger_autopatch.ops.attention.operation import Options
from tests.ops.accuracy import Case, check
from tests.ops.attention.cases import BACKWARD, FORWARD, repeated
from tests.ops.tensors import each_dtype, normal
from tests.support.compare import DEVICE

TOKENS = 90
# These are each row's tokens. The second row leaves the first after 30 tokens, and the third leaves the second.
ROWS = np.r_[:50], np.r_[:30, 50:71], np.r_[:30, 50:55, 71:TOKENS]
WINDOW = 40


def tree():
    """The ranges, and the same mask written out for each query and key."""
    slots, allowed, bounds = np.concatenate(ROWS), torch.zeros(TOKENS, TOKENS, dtype=torch.bool), {}
    for start, row in zip(np.cumsum([0, *map(len, ROWS)]), ROWS, strict=False):
        for at, token in enumerate(row):
            allowed[token, row[max(at - WINDOW, 0) : at + 1]] = True
            bounds.setdefault(token, (start + max(at - WINDOW, 0), start + at + 1))
    first, end = torch.tensor([bounds[token] for token in range(TOKENS)], device=DEVICE).T[:, None]
    return KeyRanges(first, end, TOKENS, copies=KeyCopies.of(slots, TOKENS, DEVICE)), allowed.to(DEVICE)


@each_dtype
def test_values_and_gradients(dtype):
    options, (ranges, allowed) = Options(24**-0.5), tree()

    def inputs():
        shapes = {"q": (4, 24), "k": (2, 24), "v": (2, 40)}
        return {name: normal(1, TOKENS, *shape, dtype=dtype).transpose(1, 2) for name, shape in shapes.items()}

    def stock(q, k, v):
        return F.scaled_dot_product_attention(q, repeated(k, 4), repeated(v, 4), allowed).transpose(1, 2).contiguous()

    def through(function):
        return lambda q, k, v: function(options, q, k, v, ranges)

    launched = FORWARD, [*BACKWARD, "attention_sum_copies"]
    check(Case(inputs, through(operation.run), stock, through(operation.reference), *launched))


def test_the_dense_mask():
    ranges, allowed = tree()
    assert torch.equal(Structure(ranges, False, True).allowed()[0, 0], allowed)


def test_bucket_padding_gets_no_gradient():
    """Its 1,200 values a token also take more than one block."""
    places = torch.arange(TOKENS + 6, device=DEVICE).clamp(max=TOKENS - 1)
    copies, slots = KeyCopies(*(x[:, places] for x in tree()[0].copies)), torch.from_numpy(np.concatenate(ROWS))
    grad = torch.randint(-9, 9, (1, 2, copies.sources.numel(), 600), device=DEVICE).float()
    expected = grad.new_zeros(1, 2, len(places), 600).index_add_(2, slots.to(DEVICE), grad[:, :, : len(slots)])
    assert torch.equal(key_copies.summed(grad, copies), expected)
