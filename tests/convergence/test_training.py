"""Mini models trained with kernels end where stock's do: in losses, final logits and weights."""

import copy

import pytest
import torch

import liger_autopatch as la
from tests.ops.scan.harness import SETTINGS, hybrid
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls, pooled_differences
from tests.support.models import tiny_model
from tests.support.reference import exact_scans, precise_copy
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
    "qwen3.5": ("qwen3_5_text", False, {"delta_rule", "causal_conv", LOSS}),
    "mamba-2": ("granitemoehybrid", False, {"ssm_scan", "causal_conv", LOSS}),
}
PRECISIONS = ("fp32", "bf16", "bf16-autocast")
# layout: the minis that train on it, further kernels that must run
LAYOUTS = {
    "dense": (MINIS, set()),
    "right-padded": (("llama", "gemma2", "gpt2", "llama-lora", "qwen3.5", "mamba-2"), {"attention", "unpad"}),
    "left-padded": (("llama",), {"attention", "unpad"}),
    "packed": (("llama",), {"attention"}),
}
IN_CI = {("llama", "fp32", "dense")}
CASES = [
    pytest.param(name, precision, layout, marks=() if (name, precision, layout) in IN_CI else pytest.mark.slow)
    for layout, (names, _) in LAYOUTS.items()
    for name in names
    for precision in PRECISIONS
]


def counting_batch(generator, layout):
    """Rows that count upwards from a random start, which a mini model learns in a few steps."""
    tokens = (torch.randint(16, (2, 1), generator=generator) + torch.arange(12)) % 16 + 4
    labels = tokens.clone()
    labels[0, :3] = -100
    batch = {"input_ids": tokens}
    if layout != "dense":
        # The second row is cut here: one side is padding, or each is a document.
        places = torch.arange(12) - torch.tensor([[0], [torch.randint(4, 9, (), generator=generator)]])
        if layout == "packed":
            batch["position_ids"] = places.where(places >= 0, torch.arange(12))
            labels[places == 0] = -100
        else:
            places = places if layout == "left-padded" else places.flip(1)
            batch["attention_mask"] = (places >= 0).long()
            labels[places <= 0] = -100
    return {name: value.to(DEVICE) for name, value in (batch | {"labels": labels}).items()}


def train(model, seed, layout, autocast=False):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before = torch.cat([weight.detach().flatten() for weight in weights])
    # With the usual epsilon, Adam takes a full step along a gradient that is only rounding noise.
    optimizer = torch.optim.AdamW(weights, lr=3e-3, eps=1e-4)
    losses, options = [], {"use_cache": False} if layout == "packed" else {}
    for _ in range(STEPS):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = model(**counting_batch(generator, layout), **options).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        logits = model.eval()(**counting_batch(generator, "dense")).logits.cpu()
    # The change, not the weights themselves, most of whose size is their common starting point.
    change = torch.cat([weight.detach().flatten() for weight in weights]) - before
    return {"losses": torch.stack(losses).cpu(), "final logits": logits, "change of weights": change.cpu()}


def mini_model(model_type, adapted, dtype):
    model = (hybrid if model_type in SETTINGS else tiny_model)(model_type, dtype=dtype)
    if not adapted:
        return model
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


@pytest.mark.parametrize(("name", "precision", "layout"), CASES)
def test_training_ends_where_stock_does(name, precision, layout):
    activate_afresh()
    model_type, adapted, expected = MINIS[name]
    model = mini_model(model_type, adapted, torch.bfloat16 if precision == "bf16" else torch.float32)
    if not any(weight.dim() == 3 for weight in model.parameters()):
        expected = expected - {"moe"}  # transformers 4 keeps experts as a list of MLPs.
    autocast = precision == "bf16-autocast"
    reference_model = model if autocast else precise_copy(model)

    def trial(seed):
        routing = Routing()
        with la.disabled(), routing.recorded(), exact_scans():
            reference = train(reference_model, seed, layout)
        with la.disabled(), routing.replayed():
            stock = train(model, seed, layout, autocast)
        with routing.replayed():
            ours = train(model, seed, layout, autocast)
        assert ours["losses"][-4:].mean() < 0.8 * ours["losses"][:4].mean(), "the model did not learn"
        return ours, stock, reference

    assert pooled_differences(map(trial, range(MAX_RUNS))) == {}
    assert expected | LAYOUTS[layout][1] <= set(kernel_calls(la.report())), la.report()
