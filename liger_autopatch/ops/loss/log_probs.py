"""Each row's log-probability of its target, with the row's entropy, its mean logit and whether the target is on top.

The logits are a head's, (rows, vocabulary), computed a chunk at a time. It saves the operands, from which backward
computes the logits again. A frozen head is spared that matmul: the gradient of a row's hidden state has a direction
that is known in forward, so it is formed there and saved, and backward only scales each row.
"""

from __future__ import annotations

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need
from liger_autopatch.core.validation.samples import Sampler
from . import labels, launchers, softmax_kernel, statistics
from .launchers import Head, Logits, Term
from .softmax_kernel import Statistics, StatisticsGradients
from .statistics import Sinks, Spec

# With no weight gradient to sum, chunks of a quarter of the usual size cost little time.
_FROZEN_CHUNKS = 4


class Outputs(NamedTuple):
    """One fp32 number a row in each field. The last two have no gradient."""

    log_probs: Tensor
    entropy: Tensor
    mean_logit: Tensor
    is_top: Tensor  # 1 where the target is the first of the largest logits, as `argmax` has it


class Saved(NamedTuple):
    inputs: Head[Tensor]
    direction: Tensor | None  # the gradient of the hidden states, for a gradient of 1 on each log-probability


def reference(logits: Logits, targets: Tensor) -> Outputs:
    z = statistics.reference_logits(logits)
    log_p = z.log_softmax(-1)
    # As a function of the other logits alone, a confident row's log-probability keeps its precision.
    others = z.scatter(-1, targets[:, None], -torch.inf).logsumexp(-1)
    log_probs = torch.nn.functional.logsigmoid(z.gather(-1, targets[:, None])[:, 0] - others)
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


def forward(spec: Spec, sinks: Sinks, needs: Head[Need]) -> tuple[Outputs, Saved]:
    head = spec.handover.pop()
    assert isinstance(head, Head)
    [(hidden, weight)], [need] = head.terms, needs.terms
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
    picked = torch.zeros_like(of_entropy) if of_log_probs is None else of_log_probs
    picked = picked.contiguous()
    if of_entropy is None:
        factors = StatisticsGradients(-picked, picked)
    else:
        factors = StatisticsGradients(of_entropy - picked, picked, None, -of_entropy)
    return _run_chunks(spec, saved.inputs, None, factors, needs)[1]


_operation: Operation = Operation(
    "LogProbs",
    forward,
    backward,
    lambda spec, operands: reference(spec.logits(operands), spec.targets),  # type: ignore[arg-type]
    constants=lambda outputs, needs: outputs[2:],
    sampler=Sampler(statistics.sampled, statistics.completed, device=lambda spec, sinks: spec.targets.device),
)


def run(logits: Logits, sinks: Sinks, targets: Tensor) -> Outputs:
    """For a head of one term, with launchable operands and at least one row."""
    spec = Spec.of(logits, labels.asserted_in_range(targets, logits.width), True)
    # Without gradients the detached operands stand in for the sinks, so that forward forms none.
    return _operation(spec, sinks if torch.is_grad_enabled() else spec.handover[0])
