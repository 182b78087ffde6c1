"""A weighted sum of cross entropies, `sum(shares * row losses)`, with one share a row.

The gradient's direction is known in forward, so it is formed there, while each chunk of logits is at hand. It saves
those gradients, which backward only scales. The operands are saved too if a second derivative may be taken here.
"""

from __future__ import annotations

import warnings

import torch.nn.functional as F
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, emptied, map_record
from liger_autopatch.core.runtime import KernelError
from liger_autopatch.core.validation.samples import Blank, Sampler
from liger_autopatch.ops.common.matmul import rescale
from . import launchers, statistics
from .launchers import Logits, Operands
from .softmax_kernel import Statistics, StatisticsGradients
from .statistics import Sinks


class Spec(NamedTuple):
    rows: statistics.Spec
    shares: Tensor  # (rows,), fp32
    labelled: Tensor | None  # (rows,); the other rows add nothing to the loss, not even a NaN
    smoothing: float
    saves_operands: bool


class Saved(NamedTuple):
    inputs: Operands[Tensor]
    gradients: Operands[Gradient]


def row_losses(found: Statistics, smoothing: float, width: int) -> Tensor:
    losses = found.log_sum - (found.picked - found.peak)
    if smoothing:
        uniform = found.log_sum - (found.total / width - found.peak)
        losses = (1 - smoothing) * losses + smoothing * uniform
    return losses


def _total(spec: Spec, losses: Tensor) -> Tensor:
    return ((losses if spec.labelled is None else losses.where(spec.labelled, 0)) * spec.shares).sum()


def reference(spec: Spec, operands: Operands[Tensor]) -> Tensor:
    z, targets = statistics.reference_logits(spec.rows.logits(operands)), spec.rows.targets.long()
    return _total(spec, F.cross_entropy(z, targets, reduction="none", label_smoothing=spec.smoothing))


def forward(spec: Spec, sinks: Sinks, needs: Operands[Need]) -> tuple[Tensor, Saved]:
    rows, shares, _, smoothing, saves_operands = spec
    logits = rows.logits(rows.handover.pop())
    found = shares.new_empty((len(shares), len(Statistics._fields)))
    of_total = shares * (-smoothing / logits.width) if smoothing else None
    factors = StatisticsGradients(shares, shares * (smoothing - 1), of_total)
    gradients = launchers.gradients(logits, rows.targets, factors, needs, found, rows.moments)
    loss = _total(spec, row_losses(Statistics(*found.unbind(1)), smoothing, logits.width))
    return loss, Saved(logits.operands if saves_operands else emptied(logits.operands), gradients)


def _scaled(formed: Tensor, grad: Tensor) -> Tensor:
    """`reference` cannot stand in for this kernel, since the operands may not have been saved."""
    try:
        return rescale(formed, grad)
    except KernelError as error:
        warnings.warn(f"liger-autopatch: using PyTorch for a backward pass: {error}", stacklevel=1)
        return formed.copy_(formed.float() * grad)


def scaled_gradients(formed: Operands[Gradient], grad: Tensor) -> Operands[Gradient]:
    """Scales the gradients that forward formed, in place unless backward may run again."""
    is_kept = _torch.is_graph_kept()
    return map_record(lambda x: _scaled(x.clone() if is_kept else x, grad), formed)


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Operands[Need]) -> Operands[Gradient]:
    return scaled_gradients(saved.gradients, grad)


def _describe(spec: Spec, sinks: Sinks) -> tuple[tuple, Operands]:
    parts, blanks = statistics.sampled(spec.rows, sinks)
    return (parts, Blank(parts[1].shape, spec.shares.dtype, 0, 1), 0.25 if spec.smoothing else 0.0), blanks


def _complete(parts: tuple, sinks: Operands[Tensor]) -> tuple[Spec, Operands[Tensor]]:
    rows, shares, smoothing = parts
    return Spec(statistics.completed(rows, sinks)[0], shares, None, smoothing, saves_operands=True), sinks


_SAMPLER = Sampler(_describe, _complete, device=lambda spec, sinks: spec.shares.device)
_operation: Operation = Operation(
    "WeightedLoss", forward, backward, reference, form_of=statistics.form_of, sampler=_SAMPLER
)  # type: ignore[arg-type]


def run(
    logits: Logits, sinks: Sinks, targets: Tensor, shares: Tensor, labelled: Tensor | None, smoothing: float,
    saves_operands: bool,
) -> Tensor:  # fmt: skip
    """The operands must be launchable, and the targets within the vocabulary."""
    rows = statistics.Spec.of(logits, targets, smoothing > 0)
    return _operation(Spec(rows, shares, labelled, smoothing, saves_operands), sinks)
