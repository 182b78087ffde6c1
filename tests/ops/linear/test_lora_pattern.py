"""PEFT's own LoRA layers, over plain and quantised bases."""

import copy

import pytest
import torch
from torch import nn

import liger_autopatch as la
from tests.support.blocks import GatedMLP, Layer, applied, assert_like_stock, assert_same_draws, hidden, ran, row
from tests.support.compare import DEVICE
from tests.support.configs import HIDDEN
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import assert_step_matches_stock

peft = pytest.importorskip("peft")

TARGETS = ["q", "k", "v", "out", "gate", "up", "down"]


def _randomise_adapters(model):
    """A new adapter adds nothing, and would hide any fault."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.2)
    return model


def adapted(module, dtype=torch.float32, targets=TARGETS, narrow_adapters=False, **options):
    config = peft.LoraConfig(r=8, lora_alpha=12, target_modules=targets, **options)
    model = peft.get_peft_model(module.to(DEVICE, dtype), config, autocast_adapter_dtype=not narrow_adapters)
    return applied(_randomise_adapters(model), dtype=None)


def biased():
    mlp = GatedMLP()
    mlp.gate, mlp.down = nn.Linear(HIDDEN, 96), nn.Linear(96, HIDDEN)
    return mlp


class Autocast(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype != torch.float64):
            return self.inner(x)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"bias": "all"}, {"lora_bias": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_adapter_options_get_the_kernel(options):
    assert_like_stock(adapted(biased(), **options))
    assert ran()["lora"] >= 3


@pytest.mark.parametrize("narrow_adapters", [False, True])
def test_adapters_over_a_bf16_base(narrow_adapters):
    assert_like_stock(adapted(Layer(), torch.bfloat16, narrow_adapters=narrow_adapters))
    assert ran()["lora"] >= 7
    assert row("Linear", "lora").stock_calls == 0


def test_adapters_under_autocast():
    assert_like_stock(Autocast(adapted(Layer())))
    assert ran()["lora"] >= 7


def test_some_projections_with_adapters_and_some_without():
    assert_like_stock(adapted(Layer(), targets=["q", "v", "up"], rank_pattern={"v": 4}))
    assert ran()["lora"] >= 3


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_draws_stocks_masks(dtype, tolerance, autocast):
    model = adapted(Layer(), dtype, lora_dropout=0.5)
    assert_same_draws(Autocast(model) if autocast else model, dtype, 3e-2 if autocast else tolerance)
    assert ran()["lora"] == 7


def test_dora_takes_the_stock_path():
    assert_like_stock(adapted(GatedMLP(), use_dora=True))
    assert row("Linear", "lora").kernel_calls == 0
    assert ran()["swiglu"]


def test_every_change_to_the_adapters_after_the_first_step_is_followed():
    model = adapted(Layer())

    def runs_kernel():
        before = ran()["lora"]
        assert_like_stock(model)
        return ran()["lora"] > before

    assert runs_kernel()
    with model.disable_adapter():
        assert not runs_kernel()
    model.add_adapter("other", peft.LoraConfig(r=4, target_modules=["q", "up"]))
    _randomise_adapters(model).set_adapter("other")
    assert runs_kernel()
    model.base_model.set_adapter(["default", "other"])
    runs_kernel()
    assert "several adapters" in row("Linear", "lora").reason
    model.set_adapter("default")
    model.base_model.model.mlp.up.set_scale("default", 3.0)
    assert runs_kernel()
    model.merge_adapter()
    assert not runs_kernel()
    model.unmerge_adapter()
    assert runs_kernel()
    assert_like_stock(model.merge_and_unload())


@pytest.mark.parametrize("child", ["base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"])
def test_a_hook_inside_an_adapter_changes_the_result(child):
    model, calls = adapted(GatedMLP()), []
    model(hidden())
    model.base_model.model.up.get_submodule(child).register_forward_hook(lambda *a: calls.append(1) or a[2] * 2)
    model(hidden())
    assert len(calls) == 1
    assert_like_stock(model)


def test_adapters_chosen_row_by_row(patched):
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(target_modules="all-linear"))
    model, ids = _randomise_adapters(model).eval(), tiny_batch(model)["input_ids"]
    model(input_ids=ids)
    with la.disabled():
        stock = model(input_ids=ids, adapter_names=["default", "__base__"]).logits
    ours = model(input_ids=ids, adapter_names=["default", "__base__"]).logits
    torch.testing.assert_close(ours + 0, stock, rtol=1e-4, atol=1e-4)
    assert ran()["lora"] == row("Linear", "lora").stock_calls


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_whole_model_trains_and_its_adapter_opens_without_kernels(patched, family, tmp_path):
    model = _randomise_adapters(peft.get_peft_model(tiny_model(family), peft.LoraConfig(target_modules="all-linear")))
    assert_step_matches_stock(model)
    assert ran()["lora"]
    batch = tiny_batch(model)
    loss = model(**batch).loss
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    la.deactivate()
    torch.testing.assert_close(peft.PeftModel.from_pretrained(tiny_model(family), tmp_path)(**batch).loss, loss)


def _quantised(bits, dtype):
    bnb = pytest.importorskip("bitsandbytes")
    mlp = GatedMLP(128)
    for name in ("gate", "up", "down"):
        plain = getattr(mlp, name)
        sizes = plain.in_features, plain.out_features, False
        if bits == 4:
            layer = bnb.nn.Linear4bit(*sizes, compute_dtype=dtype, quant_type="nf4")
        else:
            layer = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
        layer.load_state_dict(plain.state_dict())
        setattr(mlp, name, layer.to(DEVICE))
    setattr(mlp, f"is_loaded_in_{bits}bit", True)
    return mlp


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_bitsandbytes_bases(bits, dropout, dtype, autocast):
    config = peft.LoraConfig(r=8, target_modules=["gate", "up", "down"], lora_dropout=dropout)
    model = _randomise_adapters(peft.get_peft_model(_quantised(bits, dtype), config))
    la.activate()
    applied(model, dtype=None)
    # An 8-bit base rounds its input, which turns a last-place difference into a whole step.
    is_exact = dtype == torch.float32 and not autocast and bits == 4
    assert_same_draws(Autocast(model) if autocast else model, dtype, 1e-5 if is_exact else 2e-2)
    assert (row("Linear4bit" if bits == 4 else "Linear8bitLt", "lora").kernel_calls, ran()["swiglu"]) == (3, 1), (
        la.report()
    )


class PackedLinear(nn.Module):
    """Like a GPTQ layer, it has integer buffers and no parameter."""

    def __init__(self):
        super().__init__()
        self.in_features = self.out_features = self.infeatures = self.outfeatures = HIDDEN
        self.register_buffer("qweight", torch.randint(-8, 8, (HIDDEN, HIDDEN), dtype=torch.int32))

    def forward(self, x):
        return x @ self.qweight.to(x.dtype) / 32


def test_pefts_gptq_layer_over_a_packed_base():
    from peft.tuners.lora.gptq import GPTQLoraLinear

    layer = GPTQLoraLinear(PackedLinear(), "default", config=peft.LoraConfig(), r=8, lora_alpha=16)
    assert_like_stock(applied(_randomise_adapters(layer)), reference=copy.deepcopy(layer))
    assert row("GPTQLoraLinear", "lora").kernel_calls
