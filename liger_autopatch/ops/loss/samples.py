"""Sample logits, on which the losses are validated at first use: see `core/validation/samples.py`.

The kernels read logits, and cuBLAS makes those from a head. So a sample keeps the vocabulary, but has a narrow head.
A few tokens hold most of each row's probability. A flat softmax would be too small a part of the gradient to be judged.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.autograd.records import with_leaves
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.samples import Blank
from . import launchers
from .launchers import Dense, Head, Logits, Operands, Term
from .softmax_kernel import Transform

ROWS = samples.SHORT_LENGTH
_NARROW = 272  # A wider head changes no constant of `matmul.rescale`, the one kernel that reads its gradients.


class SampleForm(NamedTuple):
    """What a sample keeps of `Logits`, besides their operands."""

    dtype: torch.dtype  # the operands' dtype
    is_capped: bool
    has_rows: bool  # True only for dense logits, since a head's rows are gathered before any kernel runs.

    def logits(self, sinks: Operands[Tensor]) -> Logits:
        """The sinks hold the values, which are exact in every dtype."""
        if isinstance(sinks, Dense) and 0 not in sinks.logits.stride():
            vocabulary = sinks.logits.shape[1]
            sinks.logits.data[:, :: vocabulary // 4 + 1] += round(2 * math.log(vocabulary))
        values = [None if x is None else x.detach().to(self.dtype) for x in leaves_of(sinks)]
        rows = torch.arange(0, ROWS, 2, device=values[-1].device) if self.has_rows else None  # type: ignore[union-attr]
        return Logits(with_leaves(sinks, values), Transform(1 / 32, 16.0) if self.is_capped else Transform(0.5), rows)


def _for_sink(blank: Blank | None, sink: Tensor | None, dtype: torch.dtype | None = None) -> Blank | None:
    """A trained operand's Blank has the dtype in which its gradient is formed."""
    if blank is None or sink is None or not sink.requires_grad:
        return blank
    return blank._replace(dtype=dtype or sink.dtype, requires_grad=True)


def described(logits: Logits, sinks: Operands[Tensor | None], count: int) -> tuple[SampleForm, Operands]:
    """Describes the sample for a loss over `count` rows of detached operands."""
    operands, vocabulary, dtype = logits.operands, logits.width, launchers.by_row(logits.operands).dtype
    outline = SampleForm(
        dtype, logits.transform.cap is not None, isinstance(operands, Dense) and logits.rows is not None
    )
    if isinstance(operands, Dense):
        blank = Blank((ROWS, vocabulary), dtype, -8, 8, arrangement=samples.arrangement_of(operands.logits))
        return outline, Dense(_for_sink(blank, sinks[0]))
    assert isinstance(sinks, Head)
    is_long_sum = len(launchers.spans_of(count, logits)) > launchers.NARROW_CHUNKS
    terms = []
    for term, own in zip(operands.terms, sinks.terms, strict=True):
        width = min(term.hidden.shape[1], _NARROW + term.hidden.shape[1] % 16)
        bound = samples.bound_for(width)
        hidden, weight = Blank((ROWS, width), dtype, -12, 12), Blank((vocabulary, width), dtype, -bound, bound)
        summed_in = torch.float32 if is_long_sum else None
        terms.append(Term(_for_sink(hidden, own.hidden), _for_sink(weight, own.weight, summed_in)))
    return outline, Head(_for_sink(samples.like(operands.bias), sinks.bias), tuple(terms))
