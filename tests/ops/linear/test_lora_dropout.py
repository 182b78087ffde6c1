"""Adapters with dropout keep the fusions across layers, and draw stock's masks."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import liger_autopatch as la
from liger_autopatch.core import runtime
from liger_autopatch.ops.activation import kernels as activations
from liger_autopatch.ops.linear import masked, masked_kernels
from liger_autopatch.ops.mlp import operation as mlp
from liger_autopatch.ops.mlp import tiled as tiled_mlp
from tests.habits import harness
from tests.ops.linear.test_lora_pattern import Autocast, adapted, biased
from tests.support.blocks import Attention, GatedMLP, Layer, assert_like_stock, assert_same_draws, hidden, ran, row
from tests.support.compare import DEVICE
from tests.support.configs import HIDDEN

FUSED = {"lora", "swiglu", "shared_input"}
SELECTION = "lora,swiglu,shared_input,rms_norm,residual_norm"


@pytest.fixture
def masks_of_any_dtype(monkeypatch):
    """This lets a reference in a wider dtype draw the same masks."""

    def dropout(x, rate, is_training):
        mask = torch.rand(x.shape, device=x.device) >= rate
        return x * mask / (1 - rate), mask

    monkeypatch.setattr(torch, "native_dropout", dropout)
    monkeypatch.setattr(torch._VF, "dropout", lambda *args: dropout(*args)[0] if args[2] else args[0], raising=False)


class Checkpointed(nn.Module):
    def __init__(self, inner, is_reentrant):
        super().__init__()
        self.inner, self.is_reentrant = inner, is_reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.is_reentrant)


@pytest.mark.parametrize("setup", ["fp32", "bf16", "narrow adapters", "autocast"])
def test_a_layer_keeps_its_fusions(setup, masks_of_any_dtype):
    dtype = torch.float32 if setup in ("fp32", "autocast") else torch.bfloat16
    model = adapted(Layer(), dtype, narrow_adapters=setup == "narrow adapters", lora_dropout=0.25)
    with mock.patch.object(mlp, "run", wraps=mlp.run) as whole:
        assert_like_stock(Autocast(model) if setup == "autocast" else model)
    assert whole.call_count == row("Attention", "shared_input").kernel_calls > 0
    assert not row("Attention", "shared_input").stock_calls


@pytest.mark.parametrize("targets", [["q", "v"], ["k", "up"], ["down"], ["gate", "down"]], ids=str)
def test_only_some_layers_have_adapters(targets):
    assert_same_draws(adapted(Layer(), targets=targets, lora_dropout=0.25))
    assert ran()["shared_input"] == 2


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapters_bias_is_not_scaled_by_its_dropout():
    assert_same_draws(adapted(biased(), lora_dropout=0.5, lora_bias=True))
    assert ran()["shared_input"]


def test_adapters_with_different_rates():
    model = adapted(Layer(), lora_dropout=0.25)
    model.attention.k.lora_dropout["default"].p, model.mlp.down.lora_dropout["default"].p = 0.5, 1.0
    assert_same_draws(model)
    assert ran()["lora"] == 7


class UpFirst(GatedMLP):
    def forward(self, x):
        up = self.up(x)
        return self.down(self.act(self.gate(x)) * up)


class DrawsBetween(GatedMLP):
    def forward(self, x):
        gate, skipped = self.gate(x), F.dropout(x, 0.5)
        product, other = self.act(gate) * self.up(x), F.dropout(x, 0.5)
        return self.down(product) + skipped + other


class DropsItsResult(GatedMLP):
    def forward(self, x):
        return F.dropout(self.down(self.act(self.gate(x)) * self.up(x)), 0.5)


class Transposed(Attention):
    def forward(self, x):
        return super().forward(x.mT.contiguous().mT)


class AttentionThatDrawsBetween(Attention):
    def forward(self, x):
        q = F.dropout(self.q(x), 0.5)
        return self.out(q * self.k(x) + self.v(x))


def layer_with(**children):
    layer = Layer()
    for name, kind in children.items():
        setattr(layer, name, kind())
    return layer


@pytest.mark.parametrize("is_reentrant", [None, False, True])
@pytest.mark.parametrize(
    "children",
    [{}, {"mlp": UpFirst}, {"mlp": DrawsBetween}, {"mlp": DropsItsResult}, {"attention": AttentionThatDrawsBetween},
     {"attention": Transposed}],
    ids=lambda children: "".join(kind.__name__ for kind in children.values()),
)  # fmt: skip
def test_masks_are_drawn_in_stocks_order(children, is_reentrant):
    model = adapted(layer_with(**children), lora_dropout=0.25)
    assert_same_draws(model if is_reentrant is None else Checkpointed(model, is_reentrant))
    assert ran()["lora"] >= 7


def test_nothing_is_drawn_on_a_guess():
    assert_same_draws(adapted(Attention(), targets=["q", "k", "v"], lora_dropout=0.25))
    assert "no layer plan shows the order" in row("Attention", "shared_input").reason


@pytest.mark.parametrize("failing", [(masked, "low_rank"), (activations, "forward")], ids=["matmul", "activation"])
@pytest.mark.parametrize("kind", [GatedMLP, DropsItsResult])
@pytest.mark.filterwarnings("ignore:liger-autopatch")
def test_a_kernel_that_fails_does_not_draw_again(failing, kind, monkeypatch):
    monkeypatch.delenv("LIGER_STRICT", raising=False)
    model = adapted(layer_with(mlp=kind), lora_dropout=0.25)
    with mock.patch.object(*failing, side_effect=runtime.KernelError("kernel failed")) as failed:
        assert_same_draws(Checkpointed(model, False))
    assert failed.called and "kernel failed" in str(la.report())


@pytest.mark.parametrize("failing", ["masked_gradient_of_a", "masked_gradient_of_x"])
def test_a_masked_matmul_that_fails_in_backward(failing, masks_of_any_dtype):
    model = adapted(Layer(), torch.bfloat16, narrow_adapters=True, lora_dropout=0.25)
    with (
        mock.patch.object(masked_kernels, failing, side_effect=runtime.KernelError("kernel failed")),
        pytest.warns(UserWarning, match="using PyTorch for a backward pass"),
    ):
        assert_like_stock(model)


def test_masked_matmuls_in_a_tiled_mlp(masks_of_any_dtype, monkeypatch):
    model = adapted(GatedMLP(), torch.bfloat16, narrow_adapters=True, lora_dropout=0.25)
    monkeypatch.setattr(tiled_mlp, "TILED_ABOVE", 0)
    monkeypatch.setattr(tiled_mlp, "SLICE_BYTES", 3 * 2 * 2 * model.down.in_features)
    with mock.patch.object(masked, "apply", side_effect=AssertionError):
        assert_like_stock(model)
    assert ran()["tiled_mlp"]


def test_the_input_may_change_before_backward():
    model = adapted(GatedMLP(), lora_dropout=0.25)

    class Editing(nn.Sequential):
        def forward(self, x):
            return x.add_(self[0](x))

    assert_same_draws(Editing(model))
    assert ran()["shared_input"]


def test_only_masks_are_saved_for_dropout():
    def saved_bytes(rate):
        model, sizes = adapted(GatedMLP(), lora_dropout=rate), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: None):
            model(hidden().requires_grad_())
        return sum(sizes)

    assert saved_bytes(0.25) - saved_bytes(0.0) == 10 * (2 * HIDDEN + GatedMLP().down.in_features)


@pytest.mark.parametrize("is_tiled", [False, True])
def test_a_model_with_a_second_derivative(is_tiled, masks_of_any_dtype, monkeypatch):
    monkeypatch.setattr(tiled_mlp, "TILED_ABOVE", 0)
    monkeypatch.setattr(tiled_mlp, "SLICE_BYTES", 5 * 2 * 4 * harness.model_of().config.intermediate_size)

    def code(run):
        first = {f"first {name}": x if x is None else x.clone() for name, x in run.step().items()}
        trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
        grads = torch.autograd.grad(run.model(**run.batch).loss, trained, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return first | run.gradients()

    model, tiled = harness.with_lora(harness.model_of(attn_implementation="eager"), lora_dropout=0.25), ["tiled_mlp"]
    kernels = tiled * is_tiled
    harness.assert_like_stock(code, model.to(DEVICE).train(), {*FUSED, *kernels}, ",".join([SELECTION, *kernels]))
