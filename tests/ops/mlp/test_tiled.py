from unittest import mock

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.ops.activation import kernels as activations
from liger_autopatch.ops.linear.operation import Projection
from liger_autopatch.ops.mlp import tiled as tiled_mlp
from tests.habits.harness import assert_like_stock, model_of, with_lora
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls
from tests.support.models import tiny_batch

SELECTION = "rms_norm,swiglu,geglu,lora,shared_input,residual_norm,tiled_mlp"


@pytest.fixture
def slices(monkeypatch):
    """Cuts the tiny models' 14 tokens into slices of at most five, and lists each forward activation's tokens."""
    monkeypatch.setattr(tiled_mlp, "TILED_ABOVE", 0)
    monkeypatch.setattr(tiled_mlp, "GRADIENT_BYTES", 0)
    monkeypatch.setattr(tiled_mlp, "SLICE_BYTES", 5 * 2 * 4 * model_of().config.intermediate_size)
    sizes, forward = [], activations.forward

    def recorded(variant, gate, *others):
        sizes.append(gate.shape[:-1].numel())
        return forward(variant, gate, *others)

    with mock.patch.object(activations, "forward", recorded):
        yield sizes


def step(run):
    return run.step()


@pytest.mark.parametrize(("family", "options"), [("llama", {"mlp_bias": True}), ("phi3", {}), ("gemma2", {})])
def test_no_activation_spans_the_batch(family, options, slices):
    assert_like_stock(step, model_of(family, **options), {"tiled_mlp"}, SELECTION)
    assert set(slices) == {5, 4}


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_under_autocast(is_adapted, checkpointing, slices):
    def code(run):
        if checkpointing:
            run.model.gradient_checkpointing_enable()
        with run.autocast():
            loss = run.model(**run.batch).loss
        loss.backward()
        return {"loss": loss} | run.gradients()

    model = with_lora(model_of()) if is_adapted else model_of()
    assert_like_stock(code, model, {"tiled_mlp"}, SELECTION, is_half=True)
    assert set(slices) == {7}


def test_a_recomputation_computes_no_slice(slices):
    model = model_of()
    model.gradient_checkpointing_enable()
    activate_afresh(SELECTION)
    model(**tiny_batch(model, length=7)).loss.backward()
    assert slices == [5, 5, 4]


def test_only_the_input_is_saved(slices):
    mlp, saved = model_of().model.layers[0].mlp, []
    x = torch.randn(14, mlp.hidden_size, device=DEVICE, requires_grad=True)
    activate_afresh(SELECTION)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        mlp(x)
    assert [shape for shape in saved if shape[0] == 14] == [x.shape]


def test_second_derivative_and_evaluation(slices):
    def code(run):
        mlp = run.model.model.layers[0].mlp
        x = run.model.model.embed_tokens(run.batch["input_ids"])
        (slope,) = torch.autograd.grad(mlp(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        with torch.no_grad():
            return {"result": mlp(x)} | run.gradients()

    assert_like_stock(code, model_of(mlp_bias=True), {"tiled_mlp"}, SELECTION)


@pytest.mark.parametrize("trains", [False, True])
def test_tiling_must_save_more_than_its_gradients_cost(trains):
    gate = Projection(torch.empty(28672, 8192, dtype=torch.bfloat16, device="meta", requires_grad=trains))
    x = torch.empty(20000, 8192, dtype=torch.bfloat16, device="meta")
    assert tiled_mlp.is_due(x, [gate, gate], gate) != trains


def test_short_batches_are_not_tiled():
    model = model_of()
    activate_afresh(SELECTION)
    assert model(**tiny_batch(model)).loss.isfinite()
    calls = kernel_calls(la.report())
    assert "swiglu" in calls and "tiled_mlp" not in calls
