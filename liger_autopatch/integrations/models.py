"""Finds a transformers model's output head and its embedding."""

from __future__ import annotations

from torch import Tensor, nn

from .peft import has_lora, has_trainable_tokens


def is_model_class(cls: type) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in cls.__mro__)


def embeddings(model: nn.Module, end: str) -> nn.Module | None:
    """`end` is "input" or "output"."""
    try:
        found = getattr(model, f"get_{end}_embeddings")()
    except (AttributeError, NotImplementedError):
        return None
    return found if isinstance(found, nn.Module) else None


def text_config(model: nn.Module) -> object:
    config = getattr(model, "config", None)
    return getattr(config, "get_text_config", lambda: config)()


def vocabulary_of(model: nn.Module) -> int | None:
    return getattr(text_config(model), "vocab_size", None)


def _outputs_of(layer: nn.Linear) -> int:
    """PEFT ties a head's weight into a layer whose `in_features` and `out_features` are swapped."""
    weight = layer._parameters.get("weight")
    is_swapped = weight is not None and weight.shape == (layer.in_features, layer.out_features)
    return layer.in_features if is_swapped else layer.out_features


def head_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that may produce the logits: the head, or what a wrapper around it holds."""
    head = embeddings(model, "output")
    if head is None:
        width = vocabulary_of(model)
        return [child for child in model.children() if width and getattr(child, "out_features", None) == width]
    if type(head) is nn.Linear or has_lora(head):
        return [head]
    if adapted := [module for module in head.modules() if has_trainable_tokens(module)]:
        return adapted
    linears = [module for module in head.modules() if isinstance(module, nn.Linear)]
    return [module for module in linears if _outputs_of(module) == max(map(_outputs_of, linears))] or [head]


def stored_weight(module: nn.Module) -> Tensor | None:
    """The weight, or None if reading it would run a parametrisation, which may draw random numbers or change state."""
    if "parametrizations" in module._modules:
        return None
    weight = module._parameters.get("weight")
    # ZeRO 3 would gather the weight, on this rank alone, if it were read as an attribute.
    return weight if hasattr(weight, "ds_id") else getattr(module, "weight", None)
