"""A divergence between a student's softmax and a teacher's, without either's full logits: see `divergence_kernel.py`.

The result is one number a row, or their mean. The mean's gradients are formed in forward, while each chunk is at hand,
and saved. Otherwise both heads' operands are saved, and backward computes the logits again. The teacher is a constant.
"""

from __future__ import annotations

import math
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T, emptied, map_record
from liger_autopatch.core.runtime import can_launch
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.core.validation.first_use import or_reference
from liger_autopatch.core.validation.samples import Sampler
from . import divergence_kernel, samples, weighted
from .cross_entropy import described_head
from .divergence_kernel import Divergence, Weights
from .launchers import Logits, Operands, by_row
from .softmax_kernel import Transform
from .statistics import Sinks, form_of, reference_logits


class Spec(NamedTuple):
    job: Divergence  # without its operands
    handover: list[Operands[Tensor]]  # the student's values, which `forward` moves from here to Saved
    is_early: bool  # whether the result is the mean, whose gradients are computed in forward
    saves_operands: bool


class Inputs(NamedTuple, Generic[T]):
    student: Operands[T]  # gradient sinks, as for `statistics`
    teacher: Operands[T]


class Saved(NamedTuple):
    inputs: Inputs[Tensor]
    gradients: Operands[Gradient]


def _times(factor: Tensor, x: Tensor) -> Tensor:
    return factor * x.where(factor != 0, 0)


def reference(job: Divergence) -> Tensor:
    log_p, log_q = (reference_logits(side).log_softmax(-1) for side in (job.student, job.teacher))
    a, b, c, d, e, f, u, v = job.weights.to(log_p.dtype).split(1, -1)
    under_p, under_q = _times(a, log_p) + _times(b, log_q), _times(d, log_p) + _times(e, log_q)
    if job.is_mixed:
        is_masked = (log_p == -math.inf) & (log_q == -math.inf)
        log_m = torch.logaddexp(log_p.masked_fill(is_masked, 0) + u, log_q + v)
        under_p, under_q = under_p + _times(c, log_m), under_q + _times(f, log_m)
    return (_times(log_p.exp(), under_p) + _times(log_q.exp(), under_q)).sum(-1)


def _with_operands(job: Divergence, values: Inputs[Tensor]) -> Divergence:
    student, teacher = job.student._replace(operands=values.student), job.teacher._replace(operands=values.teacher)
    return job._replace(student=student, teacher=teacher)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Tensor, Saved]:
    values = Inputs(spec.handover.pop(), inputs.teacher)
    job = _with_operands(spec.job, values)
    sums = job.weights.new_empty(job.length)
    if not spec.is_early:
        divergence_kernel.fill_sums(job, sums)
        return sums, Saved(values, emptied(values.student))
    gradients = divergence_kernel.gradients(job, torch.full_like(sums, 1 / job.length), needs.student, sums)
    return sums.mean(), Saved(values if spec.saves_operands else emptied(values), gradients)


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    if spec.is_early:
        found = weighted.scaled_gradients(saved.gradients, grad)
    else:
        found = divergence_kernel.gradients(_with_operands(spec.job, saved.inputs), grad.contiguous(), needs.student)
    return Inputs(found, emptied(saved.inputs.teacher))


def _as_forward(spec: Spec, values: Inputs[Tensor]) -> Tensor:
    sums = reference(_with_operands(spec.job, values))
    return sums.mean() if spec.is_early else sums


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[tuple, Inputs]:
    job = _with_operands(spec.job, Inputs(spec.handover[-1], inputs.teacher))
    (student, own), (teacher, others) = (
        samples.described(side, sinks, job.length) for side, sinks in zip(job[:2], inputs, strict=True)
    )
    return (student, teacher, job.is_mixed, job.is_forward, len(job.weights) > 1, spec.is_early), Inputs(own, others)


def _complete(parts: tuple, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs[Tensor]]:
    """The weights are those of JSD, of forward KL, or of the sum of both KLs."""
    student, teacher, is_mixed, is_forward, is_by_row, is_early = parts
    student, teacher, count = student.logits(inputs.student), teacher.logits(inputs.teacher), samples.ROWS
    weights: Weights = Weights(0, 0, 0, -1, 1, 0, 0, 0) if is_forward else Weights(1, -1, 0, -1, 1, 0, 0, 0)
    if is_mixed:
        weights = Weights(0.5, 0, -0.5, 0, 0.5, -0.5, math.log(0.5), math.log(0.5))
    stacked = torch.tensor([weights] * (count if is_by_row else 1), dtype=torch.float32)
    job = Divergence(student, teacher, stacked.to(by_row(inputs.teacher).device), is_mixed, count, is_forward)
    return Spec(job, [student.operands], is_early, saves_operands=True), inputs


_SAMPLER = Sampler(_describe, _complete, device=lambda spec, inputs: by_row(inputs.teacher).device)
_operation: Operation = Operation(
    "Divergence", forward, backward, _as_forward, form_of=lambda inputs: tuple(map(form_of, inputs)), sampler=_SAMPLER
)


def run(job: Divergence, sinks: Sinks, is_total: bool, is_deferred: bool = False, is_early: bool = True) -> Tensor:
    """Each row's divergence in fp32, or their sum, for launchable heads. The flags are `cross_entropy.run`'s."""
    student, teacher = (map_record(Tensor.detach, side.operands) for side in (job.student, job.teacher))
    trains = torch.is_grad_enabled() and any(sink is not None and sink.requires_grad for sink in leaves_of(sinks))
    is_early = is_early and is_total and trains and by_row(student).dtype != torch.float16
    if trains and not (is_early and is_deferred):  # Autograd cannot save a tensor that was made in inference mode.
        teacher = map_record(lambda x: x.clone() if x.is_inference() else x, teacher)
    bare = _with_operands(job, emptied(Inputs(student, teacher)))
    found = _operation(Spec(bare, [student], is_early, not is_deferred), Inputs(sinks, teacher))
    return found * job.length if is_early else found.sum() if is_total else found


@or_reference
def _kernel_or_reference(
    student: tuple[Tensor, Tensor, Tensor | None], teacher: tuple[Tensor, Tensor, Tensor | None],
    weights: Weights[float], temperature: float, mask: Tensor | None, reduction: str,
) -> Tensor:  # fmt: skip
    positions, device = student[0].shape[:-1], student[0].device
    (head, values), (_, others) = described_head(*student), described_head(*teacher)
    if teacher[0].shape[:-1] != positions or len(teacher[1]) != len(student[1]):
        raise ValueError(
            f"the student has {tuple(positions)} positions and {len(student[1])} tokens, and the teacher "
            f"{tuple(teacher[0].shape[:-1])} and {len(teacher[1])}; they must be the same"
        )
    if mask is not None and (mask.dtype != torch.bool or mask.shape != positions):
        raise ValueError(f"mask is {mask.dtype} of {tuple(mask.shape)}; it must be bool of {tuple(positions)}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature is {temperature}; it must be positive")
    rows = None if mask is None else mask.flatten().nonzero()[:, 0].to(device)
    count, transform = positions.numel() if rows is None else len(rows), Transform(1 / temperature)
    sides = Logits(values, transform, rows), Logits(map_record(Tensor.detach, others), transform, rows)
    precision = torch.promote_types(by_row(values).dtype, torch.float32)
    stacked = divergence_kernel.stacked(weights, device, precision)
    job = Divergence(*sides, stacked, bool(weights.q_log_m), count, weights.is_forward)
    if count and can_launch(by_row(values), *leaves_of(values), *leaves_of(others)):
        found = run(job, head, is_total=reduction != "none")
    else:
        found = reference(job)
    if reduction != "none":
        return found.sum() / (max(count, 1) if reduction == "mean" else 1)
    return (found if rows is None else found.new_zeros(positions.numel()).index_copy(0, rows, found)).view(positions)


def fused_linear_kl_div(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *, bias: Tensor | None = None,
    teacher_bias: Tensor | None = None, temperature: float = 1.0, reverse: bool = False, mask: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """KL(teacher || student), or with `reverse` KL(student || teacher), at each position, in fp32.

    Each distribution is `softmax((hidden @ weight.T + bias) / temperature)`. The teacher gets no gradient, and may have
    another hidden size. Positions where `mask` is false are skipped, and the mean is over the others; it is 0 if empty.
    """
    weights = Weights(1, -1, 0, 0, 0, 0, 0, 0) if reverse else Weights(0, 0, 0, -1, 1, 0, 0, 0)
    teacher = teacher_hidden, teacher_weight, teacher_bias
    return _kernel_or_reference((hidden, weight, bias), teacher, weights, temperature, mask, reduction)


def fused_linear_jsd(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *, bias: Tensor | None = None,
    teacher_bias: Tensor | None = None, temperature: float = 1.0, beta: float = 0.5, mask: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """`beta KL(teacher || m) + (1 - beta) KL(student || m)`, where `m = beta teacher + (1 - beta) student`.

    The other arguments are those of `fused_linear_kl_div`.
    """
    if not 0 < beta < 1:
        raise ValueError(f"beta is {beta}; it must lie between 0 and 1. For either end, use fused_linear_kl_div")
    weights = Weights(1 - beta, 0, beta - 1, 0, beta, -beta, math.log1p(-beta), math.log(beta))
    teacher = teacher_hidden, teacher_weight, teacher_bias
    return _kernel_or_reference((hidden, weight, bias), teacher, weights, temperature, mask, reduction)
