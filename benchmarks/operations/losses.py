"""Cross entropy, alone and with the output head, and divergences between two heads.

Eager upcasts the logits, as transformers does.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.operations.case import Case, Providers, liger, random
from benchmarks.operations.timing import gpu_ms, memory_floor
from liger_autopatch import kernels


def eager_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def cross_entropy(tokens: int, vocabulary: int) -> Case:
    logits = random(tokens, vocabulary)
    target = torch.randint(vocabulary, (tokens,), device=logits.device)
    providers: Providers = {
        "eager": eager_cross_entropy,
        "aten": F.cross_entropy,
        "liger": lambda *inputs: liger().liger_cross_entropy(*inputs),
        "ours": kernels.cross_entropy,
    }
    return Case((logits, target), providers, memory_floor(logits.nbytes, 1, 2))


def eager_linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def fused_linear_cross_entropy(tokens: int, width: int, vocabulary: int) -> Case:
    hidden, weight = random(tokens, width), random(vocabulary, width, scale=0.02)
    target = torch.randint(vocabulary, (tokens,), device=hidden.device)

    def three_products() -> tuple[float, float]:
        gradient = random(tokens, vocabulary, trained=False)
        return gpu_ms(lambda: hidden @ weight.T), gpu_ms(lambda: (gradient @ weight, gradient.T @ hidden))

    providers: Providers = {
        "eager": eager_linear_cross_entropy,
        "liger": lambda *inputs: liger().liger_fused_linear_cross_entropy(*inputs),
        "ours": kernels.fused_linear_cross_entropy,
    }
    return Case((hidden, weight, target), providers, three_products)


def _divergence(beta: float, tokens: int, width: int, teacher_width: int, vocabulary: int) -> Case:
    """With a `beta` of 0 it is the KL divergence from the teacher."""
    hidden, weight = random(tokens, width), random(vocabulary, width, scale=0.02)
    teacher = random(tokens, teacher_width, trained=False), random(vocabulary, teacher_width, scale=0.02, trained=False)

    def eager(*inputs: Tensor) -> Tensor:
        log_p, log_q = (F.linear(*head).float().log_softmax(-1) for head in (inputs[:2], inputs[2:]))
        kl = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
        if not beta:
            return kl(log_p, log_q)
        log_m = torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
        return beta * kl(log_m, log_q) + (1 - beta) * kl(log_m, log_p)

    def four_products() -> tuple[float, float]:
        gradient = random(tokens, vocabulary, trained=False)
        forward = gpu_ms(lambda: (hidden @ weight.T, F.linear(*teacher)))
        return forward, gpu_ms(lambda: (gradient @ weight, gradient.T @ hidden))

    providers: Providers = {
        "eager": eager,
        "liger": lambda *inputs: liger().liger_fused_linear_jsd(*inputs, jsd_beta=beta),
        "ours": functools.partial(kernels.fused_linear_jsd, beta=beta) if beta else kernels.fused_linear_kl_div,
    }
    return Case((hidden, weight, *teacher), providers, four_products)


fused_linear_kl_div, fused_linear_jsd = (functools.partial(_divergence, beta) for beta in (0.0, 0.5))
