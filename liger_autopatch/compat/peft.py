"""How PEFT lays out a LoRA layer. What such a layer computes is recognised like any other code."""

from __future__ import annotations

from torch import Tensor, nn


def has_lora(module: nn.Module) -> bool:
    return "lora_A" in module._modules


def adapts_a_parameter(module: nn.Module) -> bool:
    """As PEFT's wrapper for `target_parameters` does."""
    return has_lora(module) and "parameter_name" in vars(module)


def has_trainable_tokens(module: nn.Module) -> bool:
    return "trainable_tokens_delta" in module._modules


def may_merge_into(module: nn.Module | None, weight: Tensor) -> bool:
    """Whether the module is an adapter around this weight. PEFT merges through `.data`, which leaves no trace."""
    return module is not None and bool(module._modules) and any(own is weight for own in module.parameters())
