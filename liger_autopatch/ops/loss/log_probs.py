"""Each row's log-probability of its target, with the row's entropy, its mean logit and whether the target is on top.

The logits are a head's, (rows, vocabulary), computed a chunk at a time. It saves the operands, from which backward
computes the logits again. A frozen head is spared that matmul: the gradient of a row's hidden state has a direction
that is known in forward, so it is formed there and saved, and backward only scales each row.

A frozen weight may have another dtype than the hidden states. It is then cast one band of the vocabulary at a time.
Each band is run as a head of its own, and their results are weighted by their shares of each row's probability.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need
from liger_autopatch.core.runtime import ceil_div
from liger_autopatch.core.validation.samples import Sampler
from . import labels, launchers, softmax_kernel, statistics
from .launchers import Head, Logits, Term
from .softmax_kernel import Statistics, StatisticsGradients
from .statistics import Sinks, Spec

# With no weight gradient to sum, chunks of a quarter of the usual size cost little time.
_FROZEN_CHUNKS = 4
BAND = 32768  # No more of a weight's rows are cast at once.


class Outputs(NamedTuple):
    """One fp32 number a row in each field. The last two have no gradient."""

    log_probs: Tensor
    entropy: Tensor
    mean_logit: Tensor
    is_top: Tensor  # 1 where the target is the first of the largest logits, as `argmax` has it


class Saved(NamedTuple):
    inputs: Head[Tensor]
    direction: Tensor | None  # the gradient of the hidden states, for a gradient of 1 on each log-probability
    bands: Tensor | None = None  # (bands, rows, 5): each band's statistics, if the weight is cast


def reference(logits: Logits, targets: Tensor) -> Outputs:
    z = statistics.reference_logits(logits)
    log_p = z.log_softmax(-1)
    # As a function of the other logits alone, a confident row's log-probability keeps its precision.
    others = z.scatter(-1, targets[:, None], -torch.inf).logsumexp(-1)
    log_probs = F.logsigmoid(z.gather(-1, targets[:, None])[:, 0] - others)
    return Outputs(log_probs, -(log_p.exp() * log_p).sum(-1), z.detach().mean(-1), (z.argmax(-1) == targets).to(z))


def _run_chunks(
    spec: Spec, head: Head[Tensor], found: Tensor | None, factors: StatisticsGradients | None, needs: Head[Need]
) -> tuple[Tensor, Head[Gradient]]:
    """Fills `found` with the statistics, and forms the gradients for `factors`, whichever are given."""
    [(hidden, weight)], is_top = head.terms, spec.targets.new_empty(len(spec.targets), dtype=torch.float32)
    share = 1 if needs.terms[0].weight else _FROZEN_CHUNKS
    spans = launchers.spans(len(hidden), len(weight), weight.element_size() * share)
    grads = launchers.head_gradients(head, None, spans, needs)
    for chunk in launchers.chunks(head, None, spans):
        span, x = chunk.span, chunk.logits
        part = factors and StatisticsGradients(*[None if factor is None else factor[span] for factor in factors])
        softmax_kernel.launch(
            x, spec.transform, spec.targets[span], None if found is None else found[span], found is not None,
            x if part else None, part, is_top=is_top[span],
        )  # fmt: skip
        if part:
            launchers.add_gradients(chunk, None, grads)
    return is_top, grads


def _is_cast(head: Head[Tensor]) -> bool:
    return head.terms[0].hidden.dtype != head.terms[0].weight.dtype


def _bands(head: Head[Tensor]) -> list[slice]:
    width = len(head.terms[0].weight)
    size = ceil_div(width, ceil_div(width, BAND) * 64) * 64
    return [slice(start, min(start + size, width)) for start in range(0, width, size)]


def _cast(head: Head[Tensor], band: slice = slice(None)) -> Head[Tensor]:
    [(hidden, weight)] = head.terms
    return Head(head.bias, (Term(hidden, weight[band].to(hidden.dtype)),))


def _run_band(
    spec: Spec, head: Head[Tensor], band: slice, found: Tensor | None, factors: StatisticsGradients | None
) -> tuple[Tensor, Gradient]:
    """A row whose target is in another band gets an arbitrary one."""
    spec = spec._replace(targets=(spec.targets - band.start).clamp_(0, band.stop - band.start - 1))
    needs = Head(None, (Term(head.terms[0].hidden.dtype if factors else None, None),))
    is_top, grads = _run_chunks(spec, _cast(head, band), found, factors, needs)  # type: ignore[arg-type]
    return is_top, grads.terms[0].hidden


def _shares(found: Tensor) -> tuple[Tensor, Tensor]:
    """Each band's log-probability, and the expected `-log p` of a token within it. Both are (bands, rows)."""
    peak, log_sum, _, _, expected = found.unbind(2)
    log_share = (peak - peak.amax(0) + log_sum).log_softmax(0)
    return log_share, log_sum - expected - log_share


def _forward_in_bands(spec: Spec, head: Head[Tensor], is_early: bool) -> tuple[Outputs, Saved]:
    [(hidden, weight)], bands = head.terms, _bands(head)
    order, own = torch.arange(len(bands), device=hidden.device)[:, None], spec.targets[None] // bands[0].stop
    is_own = order == own
    found = hidden.new_empty((len(bands), len(hidden), len(Statistics._fields)), dtype=torch.float32)
    minus_ones, tops = found.new_full((len(hidden),), -1), []
    direction = torch.zeros_like(hidden, dtype=torch.float32) if is_early else None
    for at, band in enumerate(bands):
        factors = StatisticsGradients(minus_ones, is_own[at].float()) if is_early else None
        is_top, part = _run_band(spec, head, band, found[at], factors)
        tops.append(is_top)
        if direction is not None and part is not None:  # It is kept as the weighted mean over the bands so far.
            peak, log_sum = found[: at + 1, :, :2].unbind(2)
            shares = (peak - peak.amax(0) + log_sum).softmax(0)[:, :, None]
            direction.mul_(shares[:at].sum(0)).addcmul_(part, shares[at])
        del part
    (peak, log_sum, picked, total, _), (log_share, entropies) = found.unbind(2), _shares(found)
    # As a function of the other bands alone, a confident row's results keep their precision.
    others = log_share.masked_fill(is_own, -torch.inf).logsumexp(0)
    log_probs = (picked - peak - log_sum).gather(0, own)[0] + F.logsigmoid(log_share.gather(0, own)[0] - others)
    if direction is not None:  # The other bands' parts lack the target's own term.
        scale, cap = spec.transform
        slope = scale if cap is None else scale * (cap - picked.gather(0, own)[0].square() / cap)
        direction.addcmul_(weight[spec.targets].to(hidden.dtype), (others.exp() * slope)[:, None])
        direction = direction.to(hidden.dtype)
    is_top = torch.stack(tops).gather(0, own)[0] * (peak.argmax(0) == own[0])
    outputs = Outputs(log_probs, (log_share.exp() * entropies).sum(0), total.sum(0) / len(weight), is_top)
    return outputs, Saved(head, direction, found)


def _backward_in_bands(spec: Spec, saved: Saved, of_log_probs: Gradient, of_entropy: Tensor) -> Tensor:
    assert saved.direction is not None and saved.bands is not None
    log_share, entropies = _shares(saved.bands)
    weights = log_share.exp() * of_entropy
    of_log_sum = weights * (1 + entropies - (log_share.exp() * entropies).sum(0))
    grad = torch.zeros_like(saved.direction, dtype=torch.float32)
    for at, band in enumerate(_bands(saved.inputs)):
        factors = StatisticsGradients(of_log_sum[at], torch.zeros_like(of_entropy), None, -weights[at])
        _, part = _run_band(spec, saved.inputs, band, None, factors)
        assert part is not None
        grad += part
    return grad if of_log_probs is None else grad.addcmul_(saved.direction, of_log_probs[:, None])


def forward(spec: Spec, sinks: Sinks, needs: Head[Need]) -> tuple[Outputs, Saved]:
    head = spec.handover.pop()
    assert isinstance(head, Head)
    [(hidden, weight)], [need] = head.terms, needs.terms
    if _is_cast(head):
        return _forward_in_bands(spec, head, bool(need.hidden))
    found = spec.targets.new_empty((len(hidden), len(Statistics._fields)), dtype=torch.float32)
    # In fp16 a gradient that has not yet met the loss scale would underflow.
    is_early = need.hidden and not (need.weight or needs.bias or hidden.dtype == torch.float16)
    ones = found.new_ones(len(hidden)) if is_early else None
    factors = None if ones is None else StatisticsGradients(-ones, ones)
    is_top, grads = _run_chunks(
        spec, head, found, factors, Head(None, (Term(need.hidden if is_early else None, None),))
    )
    peak, log_sum, picked, total, expected = found.unbind(1)
    outputs = Outputs(picked - peak - log_sum, log_sum - expected, total / len(weight), is_top)
    return outputs, Saved(head, grads.terms[0].hidden)


def backward(spec: Spec, saved: Saved, grads: Outputs, needs: Head[Need]) -> Head[Gradient]:
    of_log_probs, of_entropy = grads[:2]
    if saved.direction is not None and of_entropy is None:
        return Head(None, (Term(saved.direction * of_log_probs[:, None], None),))
    if saved.bands is not None:
        return Head(None, (Term(_backward_in_bands(spec, saved, of_log_probs, of_entropy), None),))
    picked = torch.zeros_like(of_entropy) if of_log_probs is None else of_log_probs
    picked = picked.contiguous()
    if of_entropy is None:
        factors = StatisticsGradients(-picked, picked)
    else:
        factors = StatisticsGradients(of_entropy - picked, picked, None, -of_entropy)
    return _run_chunks(spec, saved.inputs, None, factors, needs)[1]


def _sampled(spec: Spec, sinks: Sinks) -> tuple:
    """The kernel sees only bands of a weight that is cast, so the sample is the first of them."""
    head = spec.handover[-1]
    if isinstance(head, Head) and _is_cast(head):
        [(hidden, weight)] = head.terms
        spec = spec._replace(handover=[Head(None, (Term(hidden, weight[_bands(head)[0]]),))])
    return statistics.sampled(spec, sinks)


_operation: Operation = Operation(
    "LogProbs",
    forward,
    backward,
    lambda spec, operands: reference(spec.logits(_cast(operands)), spec.targets),  # type: ignore[arg-type]
    constants=lambda outputs, needs: outputs[2:],
    sampler=Sampler(_sampled, statistics.completed, device=lambda spec, sinks: spec.targets.device),
)


def run(logits: Logits, sinks: Sinks, targets: Tensor) -> Outputs:
    """For a head of one term, with launchable operands and at least one row.

    A weight of another dtype than the hidden states must be frozen and have no bias, and those may not be fp16.
    """
    spec = Spec.of(logits, labels.asserted_in_range(targets, logits.width), True)
    # Without gradients the detached operands stand in for the sinks, so that forward forms none.
    return _operation(spec, sinks if torch.is_grad_enabled() else spec.handover[0])
