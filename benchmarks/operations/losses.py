"""Cross entropy, alone and with the output head. Eager upcasts the logits, as transformers does."""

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
