"""How PEFT lays out a LoRA layer. What such a layer computes is recognised like any other code."""

from __future__ import annotations

from torch import nn


def has_lora(module: nn.Module) -> bool:
    return "lora_A" in module._modules
