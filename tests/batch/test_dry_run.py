"""Padding is left uncomputed only where nothing can see it."""

import importlib.metadata
import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.ao.quantization import MinMaxObserver
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

import liger_autopatch as la
from liger_autopatch.batch.unpadding import dry_run
from liger_autopatch.integrations import bodies
from tests.batch.harness import (
    BACKWARD,
    KEPT,
    KERNELS,
    LEFT,
    NEVER,
    RIGHT,
    assert_stocks,
    check,
    expecting,
    inputs,
    padded,
    small,
    step,
    trainers_loss,
)
from tests.integrations.trainers import settings
from tests.support.activation import activate_afresh
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("quick_attention")
needs_shared_masks = pytest.mark.skipif(transformers.__version__ < "5", reason="this model builds a mask of its own")


def first_tensor(value):
    return value if torch.is_tensor(value) else first_tensor(value[0])


def reward(model, batch):
    scores = model(**inputs(batch)).logits
    return {"loss": F.logsigmoid(scores).sum(), "scores": scores}


def reward_model(**options):
    return small("llama", AutoModelForSequenceClassification, **{"pad_token_id": 0, "use_cache": False} | options)


@pytest.mark.parametrize("name", ["deepspeed", "trace"])
def test_a_scripts_file_that_is_named_like_a_library_is_not_one(name, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    monkeypatch.setitem(sys.modules, name, own := types.ModuleType(name))
    own.__file__ = str(tmp_path / f"{name}.py")
    assert not bodies.is_library.__wrapped__(name) and bodies.is_library("logging")


def _only_the_loss(model, batch):
    return {"loss": model(**batch).loss}


def _named_on_the_way(model, batch):
    return {"loss": (outputs := model(**batch)).loss, "logits": outputs.logits + 0}


def _through_a_function(model, batch):
    kept = {}
    return {"loss": kept.setdefault("outputs", model(**batch)).loss, "logits": kept["outputs"].logits + 0}


def _through_a_wrapper(model, batch):
    def wrapper():
        kept.append(model(**batch))
        return kept[0]

    kept = []
    return {"loss": wrapper().loss, "logits": kept[0].logits + 0}


def _hooked_on_the_way(model, batch):
    kept = []
    with model.register_forward_hook(lambda _, args, outputs: kept.append(outputs)):
        return {"loss": model(**batch).loss, "logits": kept[0].logits + 0}


@pytest.mark.parametrize(
    "script", [_only_the_loss, _named_on_the_way, _through_a_function, _through_a_wrapper, _hooked_on_the_way]
)
def test_a_call_of_which_the_script_takes_only_the_loss(script):
    check(small(use_cache=True), script=script, mode=NEVER if script is _only_the_loss else BACKWARD)


@pytest.mark.parametrize("name", ["model.layers.0", "model.layers.1", "model.norm", "model", "lm_head", ""])
@pytest.mark.parametrize("before", [False, True], ids=["after", "before"])
def test_a_hook_that_comes_later_sees_the_padded_positions(name, before):
    def hooked(model, batch):
        seen, module = [], model.get_submodule(name)
        if before:
            handle = module.register_forward_pre_hook(lambda _, args: seen.extend(args[:1]))
        else:
            handle = module.register_forward_hook(lambda _, args, result: seen.append(first_tensor(result)))
        with handle:
            return trainers_loss(model, batch) | {f"seen {at}": x + 0 for at, x in enumerate(seen)}

    model = small(num_hidden_layers=2)
    check(model, script=trainers_loss, mode=NEVER)
    assert_stocks(model, script=hooked, mode=BACKWARD, reason="a hook")
    assert_stocks(model, script=trainers_loss, mode=NEVER)


def test_a_hook_on_the_embedding_runs_once_on_the_whole_batch():
    model, shapes = small(), []

    def add_noise(_, args, result):
        shapes.append(result.shape[:2])
        return result + torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)

    model.get_input_embeddings().register_forward_hook(add_noise)
    activate_afresh(KERNELS)
    step(model, padded(), trainers_loss)
    assert shapes == [(3, 8)]
    assert_stocks(model, script=trainers_loss, mode=NEVER)


def test_a_global_hook_keeps_the_padding():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        check(small(), script=trainers_loss, mode=KEPT, reason="hook")


class Penalised(LlamaForCausalLM):
    """Its extra term comes only once it has been called a few times, so no dry run could show it."""

    calls = 0

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        outputs = super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels)
        Penalised.calls += 1
        return {"loss": outputs.loss + (Penalised.calls > 0) * outputs.logits.detach().mean()}


def test_the_scripts_own_model_class_is_neither_dry_run_nor_trusted():
    model = small()
    model.__class__, Penalised.calls = Penalised, 0
    activate_afresh(KERNELS)
    with expecting(BACKWARD):
        step(model, padded(), trainers_loss)
    assert Penalised.calls == 1
    assert_stocks(model, script=trainers_loss)


def _mean_logit(logits, labels, **_):
    return logits.detach().mean() + F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def test_a_loss_function_that_is_set_later():
    model = small()
    check(model, script=trainers_loss, mode=NEVER)
    model.loss_function = _mean_logit
    assert_stocks(model, script=trainers_loss, reason="it runs _mean_logit")


@pytest.mark.parametrize("place", ["table", "class"])
def test_a_loss_function_that_is_replaced_later(monkeypatch, place):
    model = small()
    check(model, script=trainers_loss, mode=NEVER)
    if place == "table":
        monkeypatch.setitem(sys.modules["transformers.loss.loss_utils"].LOSS_MAPPING, "ForCausalLM", _mean_logit)
    else:
        monkeypatch.setattr(type(model), "loss_function", staticmethod(_mean_logit), raising=False)
    assert_stocks(model, script=trainers_loss)


@needs_shared_masks
@pytest.mark.parametrize("value", [1e-9, np.float64(0.01), torch.tensor(0.01)], ids=repr)
def test_a_term_for_every_position_that_is_switched_on_later(value):
    model = tiny_model("bamba", attn_layer_indices=[0, 1], use_cache=False, z_loss_coefficient=0.0)
    check(model, script=trainers_loss, mode=NEVER)
    model.z_loss_coefficient = value
    assert_stocks(model, script=trainers_loss, mode=KEPT)


def test_an_attribute_that_the_model_never_reads_needs_no_new_dry_run(monkeypatch):
    model = small()
    check(model, script=trainers_loss, mode=NEVER)
    monkeypatch.setattr(dry_run, "prove", None)
    model.the_scripts_own_counter = 1
    assert_stocks(model, script=trainers_loss, mode=NEVER)


def test_statistics_that_the_head_keeps():
    model = small()
    model.lm_head = nn.Sequential(MinMaxObserver().to(model.device), model.lm_head)
    check(model, script=trainers_loss, reason="statistics")


def test_more_logits_than_at_the_last_call():
    def keeping(count):
        def script(model, batch):
            logits = model(**inputs(batch), logits_to_keep=count).logits + 0
            return {"loss": logits[:, 0].sum(), "logits": logits}

        return script

    model = small(use_cache=False, pad_token_id=None)
    check(model, script=keeping(1), mode=NEVER)
    assert_stocks(model, script=keeping(6))


def test_a_library_function_that_is_replaced_later(monkeypatch):
    model = small()
    check(model, script=trainers_loss, mode=NEVER)
    losses = sys.modules["transformers.loss.loss_utils"]
    stock = losses.fixed_cross_entropy
    monkeypatch.setattr(losses, "fixed_cross_entropy", lambda x, *a, **k: stock(x, *a, **k) + x.detach().mean())
    assert_stocks(model, script=trainers_loss)


@pytest.mark.parametrize("way", ["function", "smoothing", "outputs"])
def test_a_trainer_that_hands_the_logits_on(tmp_path, way):
    def script(model, batch):
        arguments = TrainingArguments(**settings(tmp_path, label_smoothing_factor=0.1 * (way == "smoothing")))
        function = (lambda outputs, labels, **_: _mean_logit(outputs.logits, labels)) if way == "function" else None
        trainer = Trainer(model, arguments, compute_loss_func=function)
        loss, outputs = trainer.compute_loss(model, batch, True) if way == "outputs" else (None, None)
        return {"loss": trainer.compute_loss(model, batch)} if loss is None else {"loss": loss, "all": outputs.logits}

    check(small(), script=script)


def test_a_wrapper_between_trainer_and_the_model():
    class Wrapper(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, **batch):
            return {"loss": _mean_logit(self.model(**batch).logits, batch["labels"])}

    check(small(), script=lambda model, batch: trainers_loss(Wrapper(model), batch))


@pytest.mark.parametrize("rows", [RIGHT, LEFT])
@pytest.mark.parametrize("with_gradients", [True, False])
def test_a_reward_model_needs_no_trainer(rows, with_gradients):
    check(reward_model(), rows, torch.set_grad_enabled(with_gradients)(reward), NEVER)


def test_a_reward_model_that_takes_a_pad_for_its_last_token():
    check(reward_model(), script=reward, mode=NEVER, change=lambda batch: batch | {"input_ids": batch["input_ids"] + 1})


@pytest.mark.parametrize("asked", [{"use_cache": True}, {"output_hidden_states": True}])
def test_a_reward_model_that_also_returns_values_for_each_token(asked):
    model = reward_model()
    check(model, script=reward, mode=NEVER)
    for name, value in asked.items():
        setattr(model.config, name, value)
    assert_stocks(model, script=reward)


def test_trainer_drops_hidden_states_and_the_cache():
    check(small(num_hidden_layers=2, use_cache=True, output_hidden_states=True), script=trainers_loss, mode=NEVER)


@needs_shared_masks
def test_a_loss_that_takes_a_softmax_over_the_padding():
    def with_answers(batch):
        return inputs(batch) | dict.fromkeys(("start_positions", "end_positions"), batch["input_ids"][:, 0] % 3)

    model = small("bert", AutoModelForQuestionAnswering)
    model.qa_outputs.bias.requires_grad_(False)  # Its gradient is only rounding noise, as are the next two.
    model.bert.encoder.layer[0].output.LayerNorm.bias.requires_grad_(False)
    model.bert.encoder.layer[0].attention.self.key.bias.requires_grad_(False)
    check(model, script=trainers_loss, mode=KEPT, reason="a gradient reaches", change=with_answers)


@needs_shared_masks
def test_layers_that_may_be_dropped():
    model = small("opt", num_hidden_layers=2, layerdrop=1e-9)
    activate_afresh(KERNELS)
    with expecting(BACKWARD):
        step(model, padded(), trainers_loss)


def test_the_dry_run_leaves_no_trace_and_is_made_once(monkeypatch):
    model, proofs, prove = small("gpt2", keep_dropout=True), [], dry_run.prove

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), model.config.to_dict(), la.report().as_dict()

    def checked(*args):
        before = state()
        proofs.append(prove(*args))
        assert state() == before
        return proofs[-1]

    monkeypatch.setattr(dry_run, "prove", checked)
    activate_afresh(KERNELS)
    for length in range(3, 7):
        with expecting(NEVER):
            step(model, padded(("1" * length + "0", "11" + "0" * (length - 1))), trainers_loss)
    assert len(proofs) == 1
