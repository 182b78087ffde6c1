"""A planned layer spares the copies that a tensor's layout would cost, and its caller sees stock's layout."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForSpeechSeq2Seq

import liger_autopatch as la
from liger_autopatch.layer.plan import KeepsPlans
from tests.support.blocks import (
    Layer,
    RMSNorm,
    applied,
    assert_like_stock,
    assert_same_draws,
    hidden,
    normalised,
    ran,
    row,
)
from tests.support.configs import HIDDEN
from tests.support.media import audio_batch
from tests.support.models import tiny_model
from tests.support.steps import assert_step_matches_stock


def transposed(x):
    return x.mT.contiguous().mT


class AfterAConvolution(nn.Module):
    """Its dropout draws a mask that follows the layout of the layer's result."""

    def __init__(self, layer, rate=0.0):
        super().__init__()
        self.layer, self.rate = layer, rate

    def forward(self, x):
        y = self.layer(transposed(x))
        self.strides = y.stride()
        return F.dropout(y, self.rate)


class VisionLayer(Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)


class DropsBeforeAttention(Layer):
    def forward(self, x):
        x = x + self.attention(F.dropout(self.first(x), 0.3))
        return x + self.mlp(self.second(x))


class BranchFirst(VisionLayer):
    def forward(self, x):
        x = self.attention(self.first(x)) + x
        return x + self.mlp(self.second(x))


class DropsItsStream(VisionLayer):
    def forward(self, x):
        x = x + self.attention(self.first(x))
        return F.dropout(x + self.mlp(self.second(x)), 0.3)


def test_a_transposed_stream_is_fused_and_keeps_its_layout():
    model = applied(AfterAConvolution(VisionLayer()))
    assert_like_stock(model)
    assert ran()["residual_norm"] == ran()["layer_norm"] > 0 and model.strides == transposed(hidden()).stride()


@pytest.mark.parametrize("kind", [Layer, VisionLayer, DropsBeforeAttention, BranchFirst, DropsItsStream])
def test_dropout_after_a_transposed_stream_draws_stocks_masks(kind):
    model = applied(AfterAConvolution(kind(), 0.3))
    with la.disabled():
        model(hidden())
    stock_strides = model.strides
    assert_same_draws(model)
    assert model.strides == stock_strides and ran()["rms_norm"]


def test_a_norm_that_keeps_a_transposed_layout_runs_stock_code():
    model = applied(AfterAConvolution(RMSNorm(), 0.3))
    assert_same_draws(model)
    assert model.strides == transposed(hidden()).stride() and "not adjacent" in row("RMSNorm", "rms_norm").reason


class CopiesFirst(RMSNorm):
    def forward(self, x):
        return self.weight * normalised(x.contiguous(), self.eps)


class GateFirst(RMSNorm):
    def forward(self, x, gate):
        return F.silu(gate) * (self.weight * normalised(x, self.eps))


def tokens_first(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize("layout", [tokens_first, transposed])
@pytest.mark.parametrize(
    "make",
    [lambda: nn.LayerNorm(HIDDEN), lambda: nn.RMSNorm(HIDDEN, 1e-6), CopiesFirst],
    ids=["LayerNorm", "RMSNorm", "CopiesFirst"],
)
def test_a_norm_that_is_contiguous_in_stock_is_so_with_the_kernel(make, layout):
    norm, x = applied(make()), layout(hidden()).requires_grad_()
    if isinstance(norm, nn.RMSNorm) and not torch.rms_norm(x, (HIDDEN,)).is_contiguous():
        pytest.skip("this release of PyTorch keeps the input's layout")

    def results():
        y = norm(x).view(-1, HIDDEN)
        return y, torch.autograd.grad(y, (x, norm.weight), hidden(1, shape=y.shape))

    with la.disabled():
        stock = results()
    torch.testing.assert_close(results(), stock)
    assert sum(ran().values()) == 1


@pytest.mark.parametrize(("layout", "launches"), [(torch.clone, 1), (transposed, 0)])
def test_a_gated_norm_has_the_layout_that_its_gate_gives_it_in_stock(layout, launches):
    norm, x, gate = applied(GateFirst()), hidden(), layout(hidden(1))
    with la.disabled():
        stock = norm(x, gate)
    torch.testing.assert_close(norm(x, gate), stock, check_stride=True)
    assert ran()["rms_norm"] == launches


def test_a_frozen_layer_is_fused_and_its_result_needs_no_gradient():
    layer = applied(Layer().requires_grad_(False))
    with la.disabled():
        stock = layer(hidden())
    ours = layer(hidden())
    torch.testing.assert_close(ours, stock)
    assert ran()["residual_norm"] == 2 and not ours.requires_grad


@pytest.fixture
def heads():
    """The queries, keys and values of each call of SDPA on real data."""
    found = []

    class Watching(KeepsPlans):
        __module__ = "liger_autopatch"  # Kernels give way to any other mode.

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention and args[0].requires_grad and not args[0].is_meta:
                found.append(args[:3])
            return func(*args, **kwargs or {})

    with Watching():
        yield found


def whisper(**options):
    return tiny_model("whisper", AutoModelForSpeechSeq2Seq, **options)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_whisper_matches_stock_without_its_copies(patched, checkpointing):
    model = whisper(use_cache=False)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_step_matches_stock(model, audio_batch)
    assert ran()["shared_input"] and ran()["residual_norm"]


def test_attention_reads_whispers_heads_where_the_projections_wrote_them(patched, heads):
    model = whisper(use_cache=False)
    model.model.encoder(audio_batch(model)["input_features"])
    assert heads and all(type(x) is torch.Tensor and x.transpose(1, 2).is_contiguous() for call in heads for x in call)


def test_a_hooked_projection_returns_a_plain_tensor(patched, heads):
    model, seen = whisper(use_cache=False), []
    for layer in model.model.encoder.layers:
        layer.self_attn.k_proj.register_forward_hook(lambda module, args, y: seen.append(type(y)))
    model.model.encoder(audio_batch(model)["input_features"])
    assert set(seen) == {torch.Tensor} and all(x.is_contiguous() for call in heads for x in call)


def test_a_cache_holds_plain_tensors_with_stocks_values(patched):
    model = whisper(use_cache=True)
    batch = audio_batch(model)

    def cached():
        cache = model(**batch, use_cache=True).past_key_values
        return [x for layer in cache for x in layer if x is not None]

    with la.disabled():
        stock = cached()
    ours = cached()
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
    assert ours and all(type(x) is torch.Tensor and x.is_contiguous() for x in ours) and ran()["shared_input"]


class ReturnsItsInput(VisionLayer):
    def forward(self, x):
        y = x + self.attention(self.first(x))
        return y + self.mlp(self.second(y)), x


@pytest.mark.parametrize("layout", [transposed, torch.clone])
def test_a_layer_that_returns_its_input_returns_that_very_tensor(layout):
    layer, x = applied(ReturnsItsInput()), layout(hidden()).requires_grad_()
    assert layer(x)[1] is x and ran()["residual_norm"] == 2
