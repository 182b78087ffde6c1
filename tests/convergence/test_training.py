"""Mini models trained with kernels end where stock's do: in losses, final logits and weights."""

import copy

import pytest
import torch

import liger_autopatch as la
from tests.support.compare import DEVICE, kernel_calls, pooled_differences
from tests.support.models import tiny_model
from tests.support.reference import precise_copy
from tests.support.routing import Routing

STEPS = 32
MAX_RUNS = 6
LOSS = "fused_linear_cross_entropy"
# name: model type, whether it has LoRA adapters, kernels that must run
MINIS = {
    "llama": ("llama", False, {"rms_norm", "rope", "swiglu", LOSS}),
    "qwen3": ("qwen3", False, {"rms_norm", "swiglu", LOSS}),
    "gemma2": ("gemma2", False, {"rms_norm", "rope", "geglu", LOSS}),
    "gpt2": ("gpt2", False, {"activation", LOSS}),
    "llama-lora": ("llama", True, {"rms_norm", "rope", "lora", LOSS}),
    "qwen3-moe": ("qwen3_moe", False, {"rms_norm", "moe", LOSS}),
}
PRECISIONS = ("fp32", "bf16", "bf16-autocast")
IN_CI = {("llama", "fp32")}
CASES = [
    pytest.param(name, precision, marks=() if (name, precision) in IN_CI else pytest.mark.slow)
    for name in MINIS
    for precision in PRECISIONS
]


def counting_batch(generator):
    """Rows that count upwards from a random start, which a mini model learns in a few steps."""
    tokens = (torch.randint(16, (2, 1), generator=generator) + torch.arange(12)) % 16 + 4
    labels = tokens.clone()
    labels[0, :3] = -100
    return {"input_ids": tokens.to(DEVICE), "labels": labels.to(DEVICE)}


def train(model, seed, autocast=False):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before = torch.cat([weight.detach().flatten() for weight in weights])
    # With the usual epsilon, Adam takes a full step along a gradient that is only rounding noise.
    optimizer = torch.optim.AdamW(weights, lr=3e-3, eps=1e-4)
    losses = []
    for _ in range(STEPS):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = model(**counting_batch(generator)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        logits = model.eval()(**counting_batch(generator)).logits.cpu()
    # The change, not the weights themselves, most of whose size is their common starting point.
    change = torch.cat([weight.detach().flatten() for weight in weights]) - before
    return {"losses": torch.stack(losses).cpu(), "final logits": logits, "change of weights": change.cpu()}


def mini_model(model_type, adapted, dtype):
    model = tiny_model(model_type, dtype=dtype)
    if not adapted:
        return model
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_training_ends_where_stock_does(patched, name, precision):
    model_type, adapted, expected = MINIS[name]
    model = mini_model(model_type, adapted, torch.bfloat16 if precision == "bf16" else torch.float32)
    if not any(weight.dim() == 3 for weight in model.parameters()):
        expected = expected - {"moe"}  # transformers 4 keeps experts as a list of MLPs.
    autocast = precision == "bf16-autocast"
    reference_model = model if autocast else precise_copy(model)

    def trial(seed):
        routing = Routing()
        with la.disabled(), routing.recorded():
            reference = train(reference_model, seed)
        with la.disabled(), routing.replayed():
            stock = train(model, seed, autocast)
        with routing.replayed():
            ours = train(model, seed, autocast)
        assert ours["losses"][-4:].mean() < 0.8 * ours["losses"][:4].mean(), "the model did not learn"
        return ours, stock, reference

    assert pooled_differences(map(trial, range(MAX_RUNS))) == {}
    assert expected <= set(kernel_calls(la.report())), la.report()
