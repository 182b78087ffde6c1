"""A frozen linear layer with a LoRA adapter, as PEFT computes it."""

import torch.nn.functional as F
from torch import Tensor

from benchmarks.operations.case import Case, random
from benchmarks.operations.timing import gpu_ms
from liger_autopatch import kernels

SCALE = 2.0


def eager_lora(x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    return F.linear(x, weight) + F.linear(F.linear(x, lora_a), lora_b) * SCALE


def lora(tokens: int, inputs: int, outputs: int, rank: int) -> Case:
    x, weight = random(tokens, inputs), random(outputs, inputs, scale=0.02, trained=False)

    def base_products() -> tuple[float, float]:
        gradient = random(tokens, outputs, trained=False)
        return gpu_ms(lambda: x @ weight.T), gpu_ms(lambda: gradient @ weight)

    providers = {"eager": eager_lora, "ours": lambda x, weight, a, b: kernels.lora(x, weight, a, b, SCALE)}
    adapter = random(rank, inputs, scale=0.02), random(outputs, rank, scale=0.2)
    return Case((x, weight, *adapter), providers, base_products)
