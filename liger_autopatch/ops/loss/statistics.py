"""Statistics of each row of logits, from which every loss is built: see `softmax_kernel.Statistics`.

The logits are dense, or a head's, which are computed a chunk at a time. It saves the operands: backward computes the
logits again, once the gradients of the statistics are known.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, map_record
from liger_autopatch.core.validation.samples import Blank, Sampler, arrangement_of
from . import labels, launchers, samples
from .launchers import Dense, Logits, Operands
from .softmax_kernel import Statistics, StatisticsGradients, Transform

# The inputs are gradient sinks with the operands' shapes: the operands themselves, tensors that stand for them in the
# autograd graph, or None.
Sinks = Operands[Tensor | None]


class Spec(NamedTuple):
    transform: Transform
    rows: Tensor | None
    targets: Tensor  # (rows,), within the vocabulary
    moments: bool  # whether `total` and `expected` are wanted
    handover: list[Operands[Tensor]]  # the operands' values, which `forward` moves from here to Saved

    @classmethod
    def of(cls, logits: Logits, targets: Tensor, moments: bool) -> Spec:
        return cls(logits.transform, logits.rows, targets, moments, [map_record(Tensor.detach, logits.operands)])

    def logits(self, operands: Operands[Tensor]) -> Logits:
        return Logits(operands, self.transform, self.rows)


class Saved(NamedTuple):
    inputs: Operands[Tensor]


def reference_logits(logits: Logits) -> Tensor:
    """The chosen rows, transformed, in at least fp32."""
    operands, (scale, cap), rows = logits

    def chosen(matrix: Tensor) -> Tensor:
        return matrix if rows is None else matrix[rows]

    if isinstance(operands, Dense):
        x = chosen(operands.logits)
    else:
        first, *others = operands.terms
        x = F.linear(chosen(first.hidden), first.weight, operands.bias)
        for term in others:
            x = x + F.linear(chosen(term.hidden), term.weight)
    z = x.to(torch.promote_types(x.dtype, torch.float32)) * scale
    return z if cap is None else cap * torch.tanh(z)


def reference(logits: Logits, targets: Tensor) -> Statistics:
    z = reference_logits(logits)
    peak = z.detach().amax(-1)
    shifted = z - peak[:, None]
    picked = z.gather(-1, targets[:, None].long())[:, 0]
    return Statistics(peak, shifted.logsumexp(-1), picked, z.sum(-1), (shifted.softmax(-1) * shifted).sum(-1))


def forward(spec: Spec, sinks: Sinks, needs: Operands[Need]) -> tuple[Statistics, Saved]:
    operands = spec.handover.pop()
    found = spec.targets.new_empty((len(spec.targets), len(Statistics._fields)), dtype=torch.float32)
    launchers.fill_statistics(spec.logits(operands), spec.targets, found, spec.moments)
    return Statistics(*[column.contiguous() for column in found.unbind(1)]), Saved(operands)


def backward(spec: Spec, saved: Saved, grads: Statistics, needs: Operands[Need]) -> Operands[Gradient]:
    factors = StatisticsGradients(grads.log_sum, grads.picked, grads.total, grads.expected)
    return launchers.gradients(spec.logits(saved.inputs), spec.targets, map_record(Tensor.contiguous, factors), needs)


def form_of(operands: Operands) -> int:
    return 0 if isinstance(operands, Dense) else len(operands.terms)


def sampled(spec: Spec, sinks: Sinks) -> tuple[tuple, Operands]:
    logits = spec.logits(spec.handover[-1])
    outline, blanks = samples.described(logits, sinks, len(spec.targets))
    count = samples.ROWS // (1 + outline.has_rows)
    targets = Blank((count,), spec.targets.dtype, 0, logits.width, arrangement=arrangement_of(spec.targets))
    return (outline, targets, spec.moments), blanks


def completed(parts: tuple, sinks: Operands[Tensor]) -> tuple[Spec, Operands[Tensor]]:
    outline, targets, moments = parts
    return Spec.of(outline.logits(sinks), targets, moments), sinks


def _as_computed(spec: Spec, operands: Operands[Tensor]) -> Sequence[Tensor | None]:
    found = reference(spec.logits(operands), spec.targets)
    return found if spec.moments else (found.peak, found.log_sum, found.picked, None, None)


_operation: Operation = Operation(
    "Statistics",
    forward,
    backward,
    _as_computed,  # type: ignore[arg-type]
    constants=lambda found, needs: [found.peak],
    form_of=form_of,
    sampler=Sampler(sampled, completed, device=lambda spec, sinks: spec.targets.device),
)


def run_in_range(logits: Logits, sinks: Sinks, targets: Tensor, moments: bool) -> Statistics:
    """The operands must be launchable, and each row's target within the vocabulary."""
    return _operation(Spec.of(logits, targets, moments), sinks)


def run(logits: Logits, sinks: Sinks, targets: Tensor) -> Statistics:
    return run_in_range(logits, sinks, labels.asserted_in_range(targets, logits.width), True)
