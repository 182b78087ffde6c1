"""What a recomputation hands to backward past torch's hooks is there when needed, and gone afterwards."""

import pytest
import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

import liger_autopatch as la
from liger_autopatch.core.autograd.shelf import Shelf
from tests.habits.harness import assert_like_stock, model_of, with_lora
from tests.habits.test_recomputation import checkpointed, recomputed
from tests.support.models import tiny_batch

KERNELS = {"rms_norm", "swiglu", "lora"}


@pytest.fixture
def filled(monkeypatch):
    """The shelves of the first runs, as their recomputations fill them."""
    shelves, put = [], Shelf.put

    def noted(shelf, kept, outputs):
        result = put(shelf, kept, outputs)
        shelves.extend([shelf] if shelf.tensors else [])
        return result

    monkeypatch.setattr(Shelf, "put", noted)
    return shelves


def body_loss(model, x):
    return model.model(inputs_embeds=x).last_hidden_state.sin().sum()


def twice(run, x):
    loss = recomputed(body_loss, run.model, x)
    loss.backward(retain_graph=True)
    return loss


def penalised(run, x):
    return torch.autograd.grad(recomputed(body_loss, run.model, x), x, create_graph=True)[0].square().sum()


def penalised_inside(run, x):
    def region(x):
        loss = body_loss(run.model, x)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    return recomputed(region, x)


def nested(run, x):
    return recomputed(body_loss, checkpointed(run.model), x)


@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize("script", [twice, penalised, penalised_inside, nested])
def test_other_backward_passes_through_a_region(script, stops_early, filled):
    def code(run):
        x = run.model.model.embed_tokens(run.batch["input_ids"]).requires_grad_()
        with set_checkpoint_early_stop(stops_early):
            script(run, x).backward()
        return {"input's gradient": x.grad} | run.gradients()

    assert_like_stock(code, with_lora(model_of(attn_implementation="eager")), KERNELS)
    assert filled


def test_backward_empties_the_shelves_though_the_graph_is_kept(patched, filled):
    model = checkpointed(with_lora(model_of()))
    model(**tiny_batch(model)).loss.backward(retain_graph=True)
    assert filled and not any(shelf.tensors for shelf in filled), la.report()
