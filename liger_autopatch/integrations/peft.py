"""How PEFT lays out a LoRA layer. What such a layer computes is recognised like any other code."""

from __future__ import annotations

from torch import nn


def has_lora(module: nn.Module) -> bool:
    return "lora_A" in module._modules


def adapts_a_parameter(module: nn.Module) -> bool:
    """Whether this is PEFT's wrapper for `target_parameters`, which adapts a parameter and not a layer."""
    return has_lora(module) and "parameter_name" in vars(module)


def has_trainable_tokens(module: nn.Module) -> bool:
    return "trainable_tokens_delta" in module._modules
