"""TRL's trainers log the same figures with `trainer`, and compute them once backward has been launched."""

import ast
import contextlib
import copy
import functools
import gc
import importlib
import inspect
import sys
import warnings
import weakref

import peft
import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

import liger_autopatch as la
from liger_autopatch.core.dispatch.rewriting import NotRecognised
from liger_autopatch.integrations.trainer_step import head, labelled
from liger_autopatch.ops.loss import log_probs
from tests.integrations.loops import llama
from tests.integrations.runs import compare
from tests.integrations.test_trainer_step import CHANGES, TIMES, assert_same_with_and_without, outcome
from tests.integrations.test_trl import dataset, tokenizer
from tests.integrations.trainers import results_of, settings
from tests.ops.launches import recorded_launches
from tests.support.activation import activate_afresh

trl = pytest.importorskip("trl", minversion="1.21")


def made(name, folder, kind=None, **more):
    columns = {"SFT": ("prompt", "completion"), "DPO": ("prompt", "chosen", "rejected"), "GRPO": ("prompt",)}[name]
    options = {"processing_class": tokenizer(), "train_dataset": dataset(*columns), "eval_dataset": dataset(*columns)}
    if name == "GRPO":
        options["reward_funcs"] = lambda completion_ids, **_: [float(sum(row) % 5) for row in completion_ids]
        more |= {"num_generations": 2, "max_completion_length": 3}
    arguments = getattr(trl, f"{name}Config")(**settings(folder, bf16=False, **more))
    adapter = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    return (kind or getattr(trl, f"{name}Trainer"))(llama(), args=arguments, peft_config=adapter, **options)


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_logs_through_accumulation_and_evaluation(tmp_path, monkeypatch, name):
    monkeypatch.setattr(head, "install", lambda is_on: None)  # The head's kernel rounds in other places.
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 3}
    logs, *_ = assert_same_with_and_without(lambda: outcome(made(name, tmp_path, **options)), 6)
    assert "'entropy'" in logs and "'eval_entropy'" in logs


def counts_around_backward(trainer):
    """How many entropies have been logged as backward starts, and as `training_step` returns."""
    counts, backward, step = [], trainer.accelerator.backward, trainer.training_step

    def count(result=None):
        counts.append(len(trainer._metrics["train"]["entropy"]))
        return result

    trainer.accelerator.backward = lambda *args, **kwargs: count() or backward(*args, **kwargs)
    trainer.training_step = lambda *args: count(step(*args))
    trainer.train()
    return counts


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_metrics_wait_for_backward(tmp_path, name):
    activate_afresh("trainer")
    assert counts_around_backward(made(name, tmp_path, max_steps=1)) == [0, 1]
    with la.disabled():
        assert counts_around_backward(made(name, tmp_path, max_steps=1)) == [1, 1]


def test_a_subclass_that_computes_the_loss_gets_the_metrics_at_once(tmp_path):
    class Reading(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * self._metrics["train"]["entropy"][-1]

    activate_afresh("trainer")
    assert counts_around_backward(made("SFT", tmp_path, Reading, max_steps=1)) == [1, 1]


def test_a_backward_that_fails_leaves_the_metrics_logged(tmp_path):
    def failing(loss):
        raise torch.OutOfMemoryError

    activate_afresh("trainer")
    trainer = made("SFT", tmp_path)
    trainer.accelerator.backward = failing
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert len(trainer._metrics["train"]["entropy"]) == 1


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """TRL leaves the unlabelled positions out only there."""
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda device: True)


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_labelled_positions_are_found_without_a_boolean_index(tmp_path, monkeypatch, as_on_a_gpu, name):
    monkeypatch.setattr(head, "install", lambda is_on: None)
    waits = []

    class CountingWaits(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            is_trls = sys._getframe(1).f_code.co_name in ("_fused_forward", "<genexpr>", "select", "scatter")
            if is_trls and func.__name__ in ("__getitem__", "masked_scatter"):
                waits[-1] += isinstance(args[1], torch.Tensor) and args[1].dtype == torch.bool
            return func(*args, **kwargs or {})

    def job():
        waits.append(0)
        trainer = made(name, tmp_path, max_steps=2)
        with CountingWaits():
            return outcome(trainer)

    assert_same_with_and_without(job, 2)
    assert sorted(map(bool, waits)) == [False, True]


def test_labels_that_a_hook_edits_are_read_again(tmp_path, monkeypatch, as_on_a_gpu):
    monkeypatch.setattr(head, "install", lambda is_on: None)

    def job():
        trainer, given = made("SFT", tmp_path, max_steps=2), []
        trainer.model.register_forward_pre_hook(lambda _, __, kwargs: given.append(kwargs["labels"]), with_kwargs=True)

        def drop_a_row(*_):
            given[-1][0] = -100

        trainer.model.get_base_model().model.register_forward_hook(drop_a_row)
        return outcome(trainer)

    assert_same_with_and_without(job, 2)


@pytest.mark.parametrize("edit", ["mask[:, 0] = False", "mask.logical_and_(other)", "mask, other = other, mask"])
def test_a_release_that_edits_its_mask_is_left_alone(edit):
    function = ast.parse(inspect.getsource(trl.trainer.utils.add_fused_lm_head)).body[0]
    [forward] = [x for x in function.body if getattr(x, "name", None) == labelled.NAME]
    labelled.change(copy.deepcopy(forward))
    forward.body.insert(-1, ast.parse(edit).body[0])
    with pytest.raises(NotRecognised):
        labelled.change(forward)


def head_entry():
    [entry] = [entry for entry in la.report().symbols if entry.name == "ChunkedLogProbFunction"]
    return entry


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_the_head_gives_stocks_logs_and_weights(tmp_path, name):
    def job():
        trainer = made(name, tmp_path, gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=2)
        results = results_of(trainer)
        logs = [log.items() for log in trainer.state.log_history]
        return results | {f"{k} {at}": v for at, log in enumerate(logs) for k, v in log if not k.endswith(TIMES)}

    with recorded_launches() as launches:
        run = compare(job, "trainer")
    run.assert_same()
    assert "_softmax_rows" in launches and head_entry().kernel_calls >= 4 and not head_entry().stock_calls


def test_a_trainer_whose_model_was_deleted_does_not_break_the_next(tmp_path):
    activate_afresh("trainer")
    first = made("SFT", tmp_path, max_steps=1)
    first.train()
    del first.model
    assert made("SFT", tmp_path).evaluate()["eval_loss"] > 0


def test_the_head_of_a_model_that_was_not_chosen_stays_trls(tmp_path):
    la.deactivate()
    chosen, other = made("SFT", tmp_path, max_steps=1), made("SFT", tmp_path, max_steps=1)
    la.apply(chosen.model, kernels="trainer")
    chosen.train()
    calls = head_entry().kernel_calls
    other.evaluate()
    other.train()
    assert head_entry().kernel_calls == calls > 0


def test_a_precomputed_reference_still_ties_with_the_untrained_model(tmp_path):
    activate_afresh("trainer")
    arguments = trl.DPOConfig(**settings(tmp_path, bf16=False, max_steps=1, precompute_ref_log_probs=True))
    rows = dataset("prompt", "chosen", "rejected")
    trainer = trl.DPOTrainer(llama(), args=arguments, processing_class=tokenizer(), train_dataset=rows)
    trainer.train()
    assert trainer.state.log_history[0]["rewards/margins"] == 0
    assert "precomputed" in head_entry().reason and not head_entry().kernel_calls


def test_the_head_is_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "2")
    activate_afresh("trainer")
    made("DPO", tmp_path).train()
    assert head_entry().verified_calls >= 2 and head_entry().reason is None


def test_an_output_that_the_kernel_lacks_is_left_to_trl(tmp_path):
    compare(lambda: results_of(made("DPO", tmp_path, use_weighting=True)), "trainer").assert_same()
    assert "squared probabilities" in head_entry().reason and not head_entry().kernel_calls


def test_a_head_that_computes_something_else_is_left_alone(tmp_path, monkeypatch):
    function = importlib.import_module("trl.kernels").ChunkedLogProbFunction
    stock = function.forward

    @functools.wraps(stock)
    def without_temperature(ctx, *args):
        return stock(ctx, *args[:4], 1.0, *args[5:])

    monkeypatch.setattr(function, "forward", staticmethod(without_temperature))
    activate_afresh("trainer")
    made("SFT", tmp_path).train()
    assert "its numbers differ" in head_entry().reason and "apply" not in vars(function)


@pytest.mark.parametrize(
    ("is_frozen", "band", "reason"), [(True, 64, None), (False, 64, "it is trained"), (True, 32768, "less memory")]
)
def test_a_weight_that_autocast_would_cast(tmp_path, monkeypatch, is_frozen, band, reason):
    monkeypatch.setenv("LIGER_VERIFY", "2")
    monkeypatch.setattr(log_probs, "BAND", band)
    activate_afresh("trainer")
    trainer = made("SFT", tmp_path)
    trainer.model.get_output_embeddings().requires_grad_(not is_frozen)
    with torch.autocast(trainer.args.device.type, torch.bfloat16, cache_enabled=False):
        trainer.train()
    if reason is None:
        assert head_entry().verified_calls == 2 and head_entry().reason is None
    else:
        assert reason in head_entry().reason and not head_entry().kernel_calls


def _swap_a_projection(model):
    attention = model.get_decoder().layers[0].self_attn
    attention.q_proj = attention.q_proj.base_layer


def _switch_to_a_reference_adapter(model):
    model.add_adapter("ref", LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


REFERENCE_CHANGES = CHANGES | {
    "a module is swapped": _swap_a_projection,
    "one adapter layer is disabled": lambda model: (
        model.get_decoder().layers[0].self_attn.q_proj.enable_adapters(False)
    ),
    "the reference becomes an adapter": _switch_to_a_reference_adapter,
    "checkpointing is turned off": lambda model: model.gradient_checkpointing_disable(),
}


def flags_of(model):
    names = ("training", "gradient_checkpointing", "_disable_adapters", "_active_adapter")
    modules = [(len(x._forward_hooks), *map(vars(x).get, names)) for x in model.modules()]
    return modules, [x.requires_grad for x in model.parameters()]


@pytest.mark.parametrize("change", REFERENCE_CHANGES)
def test_both_passes_see_stocks_flags_and_hooks_when_the_model_changes(tmp_path, monkeypatch, change):
    monkeypatch.setattr(head, "install", lambda is_on: None)

    class Changing(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                REFERENCE_CHANGES[change](model)

    def job():
        # PEFT undoes these two changes between forward and backward, on which stock's recomputation fails.
        is_undone = change in ("a layer is frozen", "one adapter layer is disabled")
        trainer, seen = made("DPO", tmp_path, max_steps=4, gradient_checkpointing=not is_undone), []
        trainer.add_callback(Changing)
        trainer.model.register_forward_pre_hook(lambda model, _: seen.append(flags_of(model)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            logs, _, weights = outcome(trainer)
        warned = [(str(x.message), x.filename, x.lineno) for x in caught if "peft" in x.filename]
        assert len(seen) == 8 and bool(warned) >= ("disabled" in change)
        return logs, (seen, flags_of(trainer.model), warned), weights

    assert_same_with_and_without(job, 4)


def test_a_model_that_a_callback_loads_and_drops_is_freed_at_once(tmp_path):
    class Sampling(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            other = trainer.accelerator.unwrap_model(llama())
            weight = weakref.ref(other.lm_head.weight)
            del other
            gc.collect()
            freed.append(weight() is None)

    activate_afresh("trainer")
    trainer, freed = made("SFT", tmp_path, max_steps=2), []
    trainer.add_callback(Sampling)
    trainer.train()
    assert freed == [True, True]


def test_a_settled_reference_pass_makes_no_walk_of_torchs(tmp_path):
    activate_afresh("trainer")
    names, by_step = [], []

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("named_modules", "get_layer_status"):
            is_late = frame.f_locals.get("prefix", "").endswith("layers.1")
            names.extend([frame.f_code.co_name] if is_late or frame.f_code.co_name == "get_layer_status" else [])

    class Counting(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            names.clear()
            sys.setprofile(profile)

        def on_step_end(self, *args, **kwargs):
            sys.setprofile(None)
            by_step.append(set(names))

    for context in (contextlib.nullcontext, la.disabled):
        with context():
            trainer = made("DPO", tmp_path)
            trainer.add_callback(Counting)
            trainer.train()
    assert not by_step[1] and by_step[3] == {"named_modules", "get_layer_status"}


def test_a_peft_that_finds_the_status_otherwise_is_left_alone_and_reported(tmp_path, monkeypatch):
    stock = peft.peft_model.get_layer_status
    monkeypatch.setattr(peft.peft_model, "get_layer_status", lambda model: stock(model))
    activate_afresh("trainer")
    made("DPO", tmp_path, max_steps=1).train()
    [entry] = [entry for entry in la.report().symbols if entry.name == "Trainer"]
    assert entry.reason == "PeftModel.disable_adapter is left alone: this release has changed its code"
