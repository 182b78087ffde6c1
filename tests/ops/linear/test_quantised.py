"""4-bit layers get the fusions of plain ones."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.core import runtime
from liger_autopatch.core.quantised import four_bit
from liger_autopatch.ops.mlp import operation as mlp
from liger_autopatch.ops.mlp import tiled as tiled_mlp
from tests.habits import harness
from tests.ops.linear.test_lora_dropout import Checkpointed, DropsItsResult
from tests.ops.linear.test_lora_pattern import TARGETS, Autocast, _randomise_adapters, adapted, biased, peft
from tests.support.activation import activate_afresh
from tests.support.blocks import GatedMLP, Layer, applied, assert_like_stock, assert_same_draws, hidden, ran, row
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch
from tests.support.quantised import curvature, dequantised, in_4_bits

bnb = pytest.importorskip("bitsandbytes")
FP32, BF16 = torch.float32, torch.bfloat16
# Each has the other weights' dtype, the matmul dtype, and autocast. `prepare_model_for_kbit_training` gives the last.
SETUPS = {
    "fp32": (FP32, FP32, False),
    "bf16": (BF16, BF16, False),
    "bf16 under autocast": (BF16, BF16, True),
    "fp32 under autocast": (FP32, BF16, True),
}


def qlora(module, setup=SETUPS["fp32"], targets=TARGETS, nested=True, **options):
    dtype, matmul_dtype, has_autocast = setup
    config = peft.LoraConfig(r=8, target_modules=targets, **options)
    model = peft.get_peft_model(in_4_bits(module.to(DEVICE, dtype), dtype=matmul_dtype, nested=nested), config)
    applied(_randomise_adapters(model), dtype=None)
    return Autocast(model) if has_autocast else model


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("targets", [TARGETS, ["q", "v"]], ids=["all", "some"])
def test_a_layer_gets_the_fusions(setup, targets):
    model = qlora(Layer(), SETUPS[setup], targets)
    with mock.patch.object(mlp, "run", wraps=mlp.run) as whole:
        assert_like_stock(model, reference=dequantised(model))
    assert whole.call_count == row("Attention", "shared_input").kernel_calls > 0


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("targets", [TARGETS, ["q", "v"]], ids=["all", "some"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_dropout_under_checkpointing(setup, targets, is_reentrant):
    model = qlora(Layer(), SETUPS[setup], targets, lora_dropout=0.25)
    assert_same_draws(Checkpointed(model, is_reentrant), SETUPS[setup][0], 1e-5 if setup == "fp32" else 2e-2)
    assert row("Attention", "shared_input").kernel_calls and not row("Attention", "shared_input").stock_calls


@pytest.mark.parametrize("make", [biased, DropsItsResult])
@pytest.mark.parametrize("setup", ["fp32", "fp32 under autocast"])
def test_biases_and_other_steps(make, setup):
    model = qlora(make(), SETUPS[setup], nested=False, bias="all")
    assert_same_draws(model, FP32, 1e-5 if setup == "fp32" else 2e-2)
    assert ran()["shared_input"]


def test_a_weight_that_is_a_plain_attribute_as_under_fsdp_1():
    model = qlora(GatedMLP())
    layer = model.up.base_layer
    vars(layer)["weight"] = layer._parameters.pop("weight")
    assert_same_draws(model)
    assert ran()["lora"] == 3


def test_a_hooked_layer_is_called():
    model, calls = qlora(GatedMLP()), []
    model.up.base_layer.register_forward_hook(lambda module, args, y: calls.append(y) or 2 * y)
    assert_same_draws(model)
    assert len(calls) == 2 and ran()["lora"] == 3


@pytest.mark.parametrize("is_tiled", [False, True])
def test_no_unpacked_weight_outlives_its_pass(is_tiled, monkeypatch):
    monkeypatch.setattr(tiled_mlp, "TILED_ABOVE", 0)
    model, unpack, made = qlora(Layer()), four_bit.unpack, []
    la.apply(model, "all" if is_tiled else "all,-tiled_mlp")

    def watched(*args, **kwargs):
        made.append(weakref.ref((weight := unpack(*args, **kwargs)).untyped_storage()))
        return weight

    monkeypatch.setattr(four_bit, "unpack", watched)
    y = model(hidden().requires_grad_())
    gc.collect()
    assert len(made) == 7 and not any(storage() for storage in made)
    y.sum().backward()
    assert len(made) == 14 and bool(ran().get("tiled_mlp")) == is_tiled


def test_few_rows_without_gradients_keep_the_packed_matmul(monkeypatch):
    model = qlora(GatedMLP())
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    with mock.patch.object(bnb, "matmul_4bit", wraps=bnb.matmul_4bit) as matmul, torch.no_grad():
        model(hidden())
    assert matmul.call_count == 3 and ran()["lora"] == 3


@pytest.mark.parametrize("is_tiled", [False, True])
def test_second_derivative(is_tiled, monkeypatch):
    monkeypatch.setattr(tiled_mlp, "TILED_ABOVE", 0)
    model = qlora(biased())
    la.apply(model, "all" if is_tiled else "all,-tiled_mlp")
    with la.disabled():
        expected = curvature(model, hidden())
    for ours, stock in zip(curvature(model, hidden()), expected, strict=True):
        assert (ours - stock).norm() <= 1e-5 * stock.norm()
    assert ran()["shared_input"]


@pytest.mark.parametrize("setup", SETUPS)
def test_verification(setup, monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    qlora(Layer(), SETUPS[setup], lora_dropout=0.25)(hidden(dtype=SETUPS[setup][0]).requires_grad_())
    for entry in (row("GatedMLP", "swiglu"), row("Attention", "shared_input")):
        assert entry.verified_calls and entry.max_error and not entry.reason


@pytest.mark.parametrize("has_quantised_head", [False, True])
def test_a_model_under_the_import_hook(has_quantised_head):
    model = harness.model_of()
    in_4_bits(model, None if has_quantised_head else model.model.layers)
    model = harness.with_lora(model, ["q_proj", "v_proj"], lora_dropout=0.25).train()
    activate_afresh("all")

    def step():
        torch.manual_seed(0)
        loss = model(**tiny_batch(model)).loss
        return loss, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    with la.disabled():
        expected = step()
    with mock.patch.object(bnb, "matmul_4bit", wraps=bnb.matmul_4bit) as matmul:
        found = step()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    assert ran()["shared_input"] == 2
    assert matmul.call_count == 1 + has_quantised_head  # Attention's output has no adapter and nothing to fuse with.


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("is_quantised", [False, True])
def test_masks_are_drawn_for_stocks_shapes_and_dtypes(setup, is_quantised, monkeypatch):
    """A GPU's mask depends on both, and a CPU's would not show it."""
    dtype, _, has_autocast = SETUPS[setup]
    model = (
        qlora(Layer(), SETUPS[setup], lora_dropout=0.25) if is_quantised else adapted(Layer(), dtype, lora_dropout=0.25)
    )
    model = Autocast(model) if has_autocast and not is_quantised else model
    model(hidden(dtype=dtype))  # This call is only for recognition.
    drawn = {}
    for owner, name in ((torch._VF, "dropout"), (torch, "native_dropout")):
        drawn[name] = mock.Mock(wraps=getattr(owner, name))
        monkeypatch.setattr(owner, name, drawn[name], raising=False)
    model(hidden(dtype=dtype))
    with la.disabled():
        model(hidden(dtype=dtype))
    stock, ours = (
        [(c.args[0].shape, c.args[0].dtype, c.args[1]) for c in spy.call_args_list] for spy in drawn.values()
    )
    assert ours == stock and len(ours) == 7
