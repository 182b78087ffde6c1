"""The ways of training that are recorded, and the model types that each is recorded for."""

from dataclasses import dataclass

import torch

from tests.support.models import tiny_model

# These get every setting; all other types get the plain one.
FAMILIES = (
    *("llama", "qwen2", "phi3", "granite"),  # dense; with biases; packed projections; scaled residuals and logits
    *("qwen3", "gemma3_text"),  # per-head norms of queries and keys
    *("gpt2", "gpt_neox", "cohere"),  # LayerNorm; tied heads; parallel blocks
    *("mixtral", "qwen3_moe", "deepseek_v3"),  # mixtures of experts
    "gemma2",  # soft-capped logits
    *("olmo2", "bert"),  # norms after the block
)


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype = torch.float32
    checkpointing: bool = False
    use_cache: bool = True
    autocast: bool = False
    lora_dropout: float | None = None  # None for no adapters

    def model(self, model_type):
        model = tiny_model(model_type, dtype=self.dtype, **({} if self.use_cache else {"use_cache": False}))
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model if self.lora_dropout is None else _adapted(model, self.lora_dropout)


PLAIN = "fp32"
SETTINGS = {
    PLAIN: Setting(),
    "bf16-checkpointing": Setting(torch.bfloat16, checkpointing=True),
    "bf16-no-cache": Setting(torch.bfloat16, use_cache=False),
    "lora-autocast": Setting(autocast=True, lora_dropout=0.0),
    "lora-dropout-over-bf16": Setting(torch.bfloat16, lora_dropout=0.1),  # PEFT keeps the adapters in fp32
}


def settings_of(model_type):
    return list(SETTINGS) if model_type in FAMILIES else [PLAIN]


def _adapted(model, dropout):
    import peft

    # With PEFT's zeros for a start, half of the adapters' gradients would be zero.
    options = {"r": 8, "lora_alpha": 16, "lora_dropout": dropout, "init_lora_weights": False}
    layers = {name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")}
    targets = sorted(name for name in layers if model.get_submodule(name) is not model.get_output_embeddings())
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options)).train()
