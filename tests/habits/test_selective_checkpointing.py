"""Under selective checkpointing the kernels run, and the policy still decides which matmuls are saved."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers import CONFIG_MAPPING

import liger_autopatch as la
from liger_autopatch.core.dispatch import selective
from tests.batch.harness import trainers_loss
from tests.habits.harness import BODY, assert_like_stock, model_of, with_lora
from tests.integrations.loops import PADDED_STEPS, batch, padded, train
from tests.integrations.runs import compare
from tests.support.activation import activate_afresh
from tests.support.blocks import GatedMLP, applied, hidden, ran, row
from tests.support.models import IS_STACKED, tiny_batch

aten = torch.ops.aten
MATMULS = [aten.mm.default, aten.addmm.default, aten.bmm.default]


def saving_everything(context, operation, *args, **kwargs):
    return CheckpointPolicy.PREFER_RECOMPUTE if operation.is_view else CheckpointPolicy.MUST_SAVE


def selectively(model, policy=MATMULS):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    return model.train()


@pytest.mark.parametrize("policy", [MATMULS, saving_everything], ids=["matmuls", "everything"])
def test_the_kernels_run(policy):
    assert_like_stock(lambda run: run.step(), selectively(model_of("qwen3"), policy), BODY)
    assert "being traced" not in str(la.report())


@pytest.mark.parametrize(
    ("family", "kernels"),
    [("llama", {"lora", "attention", "unpad"}), ("mixtral", {"moe"}), ("qwen3_5_text", {"delta_rule", "causal_conv"})],
)
def test_training_on_padded_batches(family, kernels):
    if family not in CONFIG_MAPPING or ("moe" in kernels and not IS_STACKED):
        pytest.skip("this transformers lacks the model, or its stacked experts")

    def job():
        model = selectively(model_of(family, 2 if "delta_rule" in kernels else 1))
        model = with_lora(model) if "lora" in kernels else model
        # One update's gradients: four updates would take the hybrid's own fp32 rounding to 3e-4.
        for step in range(PADDED_STEPS):
            trainers_loss(model, padded(batch(step), (8, 3 + step % 2)))["loss"].backward()
        return {f"change of {name}": weight.grad for name, weight in model.named_parameters() if weight.requires_grad}

    run = compare(job)
    run.assert_same()
    assert kernels <= set(ran()), la.report()


def test_adapters_with_dropout_under_verification(monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    run = compare(lambda: train(with_lora(selectively(model_of()), lora_dropout=0.5)))
    run.assert_same()
    run.assert_ran(*BODY, "lora")
    assert row("LlamaMLP", "swiglu").max_error


@pytest.mark.parametrize("source", ["adapters", "attention"])
def test_a_policy_that_saves_dropout(source, monkeypatch):
    """Its recomputation then draws fewer numbers. As on a GPU, dropout is one operation here."""
    one_operation = lambda x, rate, is_training: torch.native_dropout(x, rate, is_training)[0]  # noqa: E731
    monkeypatch.setattr(torch._VF, "dropout", one_operation, raising=False)
    dropouts = {"resid_pdrop": 0.25, "attention_dropout": 0.25 * (source == "attention")}

    def trained(policy):
        torch.manual_seed(0)
        model = selectively(model_of("phi3", attn_implementation="eager", **dropouts), policy)
        activate_afresh()
        batches = [padded(batch(step), (8, 3)) for step in range(PADDED_STEPS)]
        return train(with_lora(model, lora_dropout=0.25), lambda *given: (trainers_loss(*given)["loss"], None), batches)

    torch.testing.assert_close(trained([*MATMULS, aten.native_dropout.default]), trained(MATMULS))
    assert ran()["lora"] and ran()["unpad"]


@pytest.mark.parametrize("has_adapters", [False, True])
def test_the_policy_sees_every_linear_layer(has_adapters):
    seen = []

    def policy(context, operation, *args, **kwargs):
        if operation is aten.mm.default and min(args[1].shape) > 4:  # An adapter's low-rank matmuls do not count.
            seen.append(args[1].shape)
        return CheckpointPolicy.PREFER_RECOMPUTE

    model = selectively(with_lora(model_of()) if has_adapters else model_of(), policy)
    activate_afresh()
    with la.disabled():
        model(**tiny_batch(model))
    stock = seen.copy()
    model(**tiny_batch(model))
    assert seen == 2 * stock and len(stock) == 7 and ran()["swiglu"]


def test_another_mode_around_it_still_sees_stock():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    mlp, contexts = applied(GatedMLP()), functools.partial(create_selective_checkpoint_contexts, MATMULS)
    with Watching():
        checkpoint(mlp, hidden().requires_grad_(), use_reentrant=False, context_fn=contexts).sum().backward()
    assert not ran() and not selective.is_active()
