"""A training job on a model of which accelerate keeps a layer, the last norm and the head off the device."""

import torch
from transformers import AutoModelForCausalLM

from tests.integrations.loops import batch, llama, own_loss, train
from tests.support.compare import DEVICE


def load_offloaded(folder, place, **config):
    llama(device="cpu", **config).save_pretrained(folder / "model")
    resident = 0 if DEVICE.type == "cuda" else "cpu"
    device_map = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), resident)
    device_map |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), place)
    model = AutoModelForCausalLM.from_pretrained(folder / "model", device_map=device_map, offload_folder=folder / "off")
    assert model.model.norm.weight.is_meta
    return model


def offloaded_training(folder, place, loss_of=own_loss):
    """Offloaded weights cannot be trained, so the gradient only passes through them."""
    model = load_offloaded(folder, place).train()
    for weight in model.parameters():
        weight.requires_grad_(not weight.is_meta)
    results = train(model, loss_of, read_logits=True)
    with torch.no_grad():
        return results | {"evaluation loss": loss_of(model.eval(), batch(9))[0]}
