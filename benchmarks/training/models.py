"""Builds a workload's model on the device, with the same weights whichever classes a provider has swapped in."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import device
from benchmarks.training import torch_flash
from benchmarks.training.workloads import FLASH, Shape, Workload


def make_config(shape: Shape, length: int) -> Any:
    experts = {
        "moe_intermediate_size": shape.mlp,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.experts_per_token,
        "norm_topk_prob": True,
    }
    fields = dict(
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=max(8192, length),
        use_cache=False,
        **(experts if shape.experts else {}),
    )
    if shape.layer_types:
        fields["layer_types"] = list(itertools.islice(itertools.cycle(shape.layer_types), shape.layers))
    return AutoConfig.for_model(shape.model_type, **fields | shape.settings)


def lora_config(workload: Workload, **fields: Any) -> Any:
    from peft import LoraConfig

    fields |= {"r": workload.lora_rank, "lora_alpha": 2 * workload.lora_rank, "lora_dropout": workload.lora_dropout}
    if workload.adapts_experts:
        stacked = ["experts.gate_up_proj", "experts.down_proj"]
        return LoraConfig(target_modules=[], target_parameters=stacked, **fields)
    return LoraConfig(target_modules="all-linear", **fields)


def with_its_attention(workload: Workload) -> contextlib.AbstractContextManager[None]:
    """transformers keeps the flash functions that it loads here. They are torch's, so no other package is needed."""
    is_flash = FLASH.items() <= workload.shape.settings.items()
    return torch_flash.installed() if is_flash else contextlib.nullcontext()


def build_model(workload: Workload) -> Any:
    config = make_config(workload.shape, workload.length)
    torch.manual_seed(0)  # Some vectors start random, such as sinks and decay rates.
    with torch.device(device.name()), with_its_attention(workload):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, workload.dtype))
        if workload.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if workload.quantised:
            draw_weights(model)
            quantise(model)
        if workload.lora_rank:
            from peft import get_peft_model

            model = get_peft_model(model, lora_config(workload))
    return model.train(workload.task != "decode")


def draw_weights(model: torch.nn.Module) -> None:
    """Gives each matrix memory of its own, and values seeded by its name."""
    generator = torch.Generator(device.name())
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and parameter.is_floating_point():
            generator.manual_seed(zlib.crc32(name.encode()))
            parameter.data = torch.empty_like(parameter).normal_(std=0.02, generator=generator)


@contextlib.contextmanager
def sharing_memory() -> Iterator[None]:
    """Matrices made inside lie on top of each other: enough to compile with, until `draw_weights` parts them."""
    largest: dict[torch.dtype, torch.Tensor] = {}

    def share(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if parameter.dim() > 1 and not parameter.is_meta:
            if parameter.dtype not in largest or parameter.numel() > largest[parameter.dtype].numel():
                largest[parameter.dtype] = parameter.data.view(-1)
            parameter.data = largest[parameter.dtype][: parameter.numel()].view(parameter.shape)

    with torch.nn.modules.module.register_module_parameter_registration_hook(share):
        yield


def quantise(model: Any) -> None:
    """Turns the body's linear layers into NF4, as loading with `load_in_4bit` does."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for parent in list(model.model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is torch.nn.Linear:
                layer = Linear4bit(
                    child.in_features, child.out_features, False, torch.bfloat16, quant_type="nf4", device="meta"
                )
                weight = Params4bit(child.weight.data, requires_grad=False, quant_type="nf4", module=layer)
                layer.weight = weight.to(device.name())
                setattr(parent, name, layer)
    model.is_loaded_in_4bit = True
