"""4-bit layers keep the fusions when their activations, their stored weights and their matmuls differ in dtype."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.ops.mlp import operation as mlp
from liger_autopatch.ops.mlp import tiled as tiled_mlp
from tests.graphs import harness as graphs
from tests.habits.harness import with_lora
from tests.ops.linear.test_lora_dropout import Checkpointed
from tests.ops.linear.test_lora_pattern import TARGETS, Autocast, _randomise_adapters, biased, peft
from tests.support.activation import activate_afresh
from tests.support.blocks import GatedMLP, Layer, applied, assert_like_stock, assert_same_draws, hidden, ran, row
from tests.support.compare import DEVICE
from tests.support.graphs import forced_replay
from tests.support.quantised import curvature, dequantised, in_4_bits

bnb = pytest.importorskip("bitsandbytes")
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


class Dtypes(NamedTuple):
    activations: torch.dtype
    stored: torch.dtype  # the dtype that the weights were quantised from
    compute: torch.dtype
    has_autocast: bool = False


# `prepare_model_for_kbit_training` makes the activations fp32, and fp32 is the default of `bnb_4bit_compute_dtype`.
SETUPS = {
    "prepared": Dtypes(FP32, BF16, BF16),
    "prepared, computing in fp16": Dtypes(FP32, BF16, FP16),
    "prepared, with defaults": Dtypes(FP32, BF16, FP32),
    "prepared, with defaults, under autocast": Dtypes(FP32, BF16, FP32, True),
    "bf16 with defaults": Dtypes(BF16, BF16, FP32),
    "bf16 with defaults, under autocast": Dtypes(BF16, BF16, FP32, True),
}
IN_FP32 = SETUPS["prepared, with defaults"]


def qlora(module, dtypes, targets=TARGETS, **options):
    module = in_4_bits(module.to(DEVICE, dtypes.activations), dtype=dtypes.compute, stored=dtypes.stored)
    model = peft.get_peft_model(module, peft.LoraConfig(r=8, target_modules=targets, **options))
    applied(_randomise_adapters(model), dtype=None)
    return Autocast(model) if dtypes.has_autocast else model


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("targets", [TARGETS, ["q", "v"]], ids=["all", "some"])
def test_a_layer_gets_the_fusions(setup, targets):
    model = qlora(Layer(), SETUPS[setup], targets)
    with mock.patch.object(mlp, "run", wraps=mlp.run) as whole:
        if SETUPS[setup] == IN_FP32:  # Its forward and backward read different weights, so only stock is a reference.
            assert_same_draws(model)
        else:
            assert_like_stock(model, reference=dequantised(model))
    assert whole.call_count == row("Attention", "shared_input").kernel_calls > 0


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize("setup", ["prepared", "prepared, with defaults", "bf16 with defaults"])
def test_biases_dropout_and_checkpointing(setup, is_tiled, monkeypatch):
    monkeypatch.setattr(tiled_mlp, "TILED_ABOVE", 0 if is_tiled else 2**40)
    dtypes = SETUPS[setup]
    model = Checkpointed(qlora(biased(), dtypes, lora_dropout=0.25), False)
    assert_same_draws(model, dtypes.activations, 1e-5 if dtypes == IN_FP32 else 2e-2)
    assert ran()["shared_input"] and bool(ran().get("tiled_mlp")) == is_tiled


def test_an_fp32_adapter_keeps_a_small_update():
    """It would be lost if the sum were rounded to the base's bf16."""
    model, x = qlora(GatedMLP(), SETUPS["prepared"]), hidden()
    weight = model.up.lora_B["default"].weight
    small = weight.data * 1e-4

    def update():
        """On a GPU, bitsandbytes rounds the base's own result in another way."""
        weight.data.zero_()
        base = model.up(x)
        weight.data.copy_(small)
        return base, model.up(x)

    with la.disabled():
        stock_base, stock = update()
    base, ours = update()
    assert (stock != stock_base).float().mean() > 0.9
    torch.testing.assert_close(ours, base + (stock - stock_base), rtol=1e-6, atol=1e-7)
    with mock.patch.object(bnb, "matmul_4bit") as matmul:
        model.up(x)
    assert ran()["lora"] == 3 and not matmul.called


@pytest.mark.parametrize("is_tiled", [False, True])
def test_second_derivative(is_tiled, monkeypatch):
    monkeypatch.setattr(tiled_mlp, "TILED_ABOVE", 0 if is_tiled else 2**40)
    model = qlora(biased(), IN_FP32)
    with la.disabled():
        expected = curvature(model, hidden())
    graphs.assert_close(curvature(model, hidden()), expected, 1e-5)
    assert ran()["shared_input"]


@pytest.mark.parametrize("setup", SETUPS)
def test_verification(setup, monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    qlora(Layer(), SETUPS[setup], lora_dropout=0.25)(hidden(dtype=SETUPS[setup].activations).requires_grad_())
    for entry in (row("GatedMLP", "swiglu"), row("Attention", "shared_input")):
        assert entry.verified_calls and not entry.reason


def test_the_library_follows_autocast_from_eight_rows():
    layer = qlora(GatedMLP(), IN_FP32).up.base_layer
    with torch.autocast(DEVICE.type, BF16), la.disabled():
        y = layer(hidden(shape=(8, layer.in_features)))
    assert y.dtype == FP32 and torch.equal(y, y.bfloat16().float())


@pytest.mark.parametrize(("compute", "rows"), [(FP16, 10), (FP32, 7)], ids=["other half precision", "few rows"])
def test_where_the_library_may_ignore_autocast_it_is_called(compute, rows):
    model = qlora(GatedMLP(), Dtypes(FP32, BF16, compute, True))
    with mock.patch.object(bnb, "matmul_4bit", wraps=bnb.matmul_4bit) as matmul:
        model(hidden(shape=(rows, model.inner.up.in_features)))
    assert matmul.call_count == 3 and ran()["lora"] == 3


def test_a_prepared_model_is_replayed():
    activate_afresh("replay,residual_norm,lora,swiglu,shared_input")
    model = graphs.model_of(layers=2).bfloat16()
    in_4_bits(model, model.model.layers, stored=BF16)
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    model = with_lora(peft.prepare_model_for_kbit_training(model, **options))
    with la.disabled():
        expected = [graphs.step(model, graphs.dense(seed=seed)) for seed in range(4)]
    with forced_replay():
        graphs.assert_close([graphs.step(model, graphs.dense(seed=seed)) for seed in range(4)], expected, 2e-5)
    assert graphs.replays() == 4 and ran()["shared_input"], graphs.reasons()
    assert not any(entry.stock_calls for entry in la.report().symbols if entry.kernel == "shared_input")
