"""With `trainer` alone, a job has stock's logs and weights bit for bit, whatever happens to its model."""

import ast
import collections
import functools
import gc
import inspect
import math
import sys
import weakref
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

import liger_autopatch as la
from liger_autopatch.core.dispatch.rewriting import NotRecognised, Rewrites
from liger_autopatch.integrations.trainer_step import metrics, reference_pass, walks
from liger_autopatch.integrations.trainer_step.inserting import Shortcut, insert_shortcuts
from tests.integrations.loops import llama
from tests.integrations.trainers import make_trainer
from tests.support.activation import activate_afresh

pytestmark = pytest.mark.skipif(not hasattr(Trainer, "_run_epoch"), reason="this Trainer's code is not recognised")
TIMES = ("runtime", "per_second", "_time")


def adapted():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1))


def outcome(trainer, **options):
    trainer.train(**options)
    logs = [{k: v for k, v in log.items() if not k.endswith(TIMES)} for log in trainer.state.log_history]
    modes = [module.training for module in trainer.model.modules()]
    return repr(logs), modes, trainer.model.state_dict()


def assert_same_with_and_without(job, steps):
    la.deactivate()
    torch.manual_seed(0)
    stock = job()
    activate_afresh("trainer")
    torch.manual_seed(0)
    ours = job()
    assert ours[:2] == stock[:2]
    torch.testing.assert_close(ours[2], stock[2], rtol=0, atol=0, equal_nan=True)
    [entry] = [entry for entry in la.report().symbols if entry.kernel == "trainer"]
    assert (entry.kernel_calls, entry.reason) == (steps, None)
    return ours


@pytest.mark.parametrize("clip", [0.0, 0.01])
@pytest.mark.parametrize("build", [llama, adapted])
def test_accumulation_and_evaluation(tmp_path, build, clip):
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "max_grad_norm": clip}
    assert_same_with_and_without(lambda: outcome(make_trainer(build(), tmp_path, max_steps=3, **options)), 6)


@pytest.mark.parametrize("is_filtered", [True, False])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_loss_that_is_not_finite_is_logged_as_in_stock(tmp_path, bad, is_filtered):
    def job():
        trainer = make_trainer(llama(), tmp_path, max_steps=6, logging_steps=3, logging_nan_inf_filter=is_filtered)
        step, extras = trainer.training_step, iter([0, 0, bad, bad, 0, bad])
        trainer.training_step = lambda *args: step(*args) + next(extras)
        return outcome(trainer)

    logs, *_ = assert_same_with_and_without(job, 6)
    assert ("nan" in logs or "inf" in logs) != is_filtered


def test_a_resumed_job(tmp_path):
    def job():
        make_trainer(adapted(), tmp_path, save_strategy="steps", save_steps=2).train()
        return outcome(make_trainer(adapted(), tmp_path, max_steps=4), resume_from_checkpoint=tmp_path / "checkpoint-2")

    assert_same_with_and_without(job, 4)


def test_a_trial_that_starts_without_a_model(tmp_path):
    def job():
        trainer = make_trainer(None, tmp_path, 0, {"model_init": lambda: llama()})
        trainer.train()
        trainer.model = trainer.model_wrapped = None  # as `hyperparameter_search` does between trials
        return outcome(trainer)

    assert_same_with_and_without(job, 4)


def _add_an_adapter(model):
    model.add_adapter("second", peft.LoraConfig(r=8, target_modules=["up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])


def _keep_in_evaluation(model):
    layer = model.get_decoder().layers[0].eval()
    layer.train = lambda mode=True: layer


CHANGES = {
    "a layer is frozen": lambda model: model.get_decoder().layers[0].requires_grad_(False),
    "an adapter is added": _add_an_adapter,
    "one module is put in eval mode": lambda model: model.get_decoder().layers[1].self_attn.q_proj.lora_dropout.eval(),
    "a layer stays in eval mode": _keep_in_evaluation,
    "the vocabulary grows": lambda model: model.resize_token_embeddings(300, mean_resizing=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_callback_that_changes_the_model(tmp_path, change):
    class Changing(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                CHANGES[change](model)

    extras = {"callbacks": [Changing]}
    assert_same_with_and_without(lambda: outcome(make_trainer(adapted(), tmp_path, 0, extras, max_steps=4)), 4)


def test_a_callback_may_deactivate_the_kernels(tmp_path):
    class Deactivating(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            la.deactivate()

    before = Trainer._run_epoch.__code__
    assert_same_with_and_without(lambda: outcome(make_trainer(llama(), tmp_path, 0, {"callbacks": [Deactivating]})), 1)
    assert Trainer._run_epoch.__code__ is before


def test_a_settled_step_makes_no_walk_of_torchs_and_no_test_on_the_cpu(tmp_path):
    activate_afresh("trainer")
    calls, by_step = collections.Counter(), []

    def counting(owner, name):
        stock = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args: calls.update([name]) or stock(*args))

    def profile(frame, event, _):
        if event == "call" and frame.f_code in (nn.Module.named_modules.__code__, nn.Module.train.__code__):
            calls[frame.f_code.co_name] += 1

    class Counting(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            calls.clear()
            sys.setprofile(profile)

        def on_step_end(self, *args, **kwargs):
            sys.setprofile(None)
            by_step.append(+calls)

    with counting(torch, "isnan"):
        make_trainer(adapted(), tmp_path, 0, {"callbacks": [Counting]}, max_steps=3).train()
        with la.disabled():
            make_trainer(adapted(), tmp_path, 0, {"callbacks": [Counting]}, max_steps=1).train()
    assert not by_step[2] and by_step[3].keys() == {"isnan", "named_modules", "train"}


def test_code_that_another_library_has_replaced_is_left_alone_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "floating_point_ops", lambda self, inputs: 7)
    activate_afresh("trainer")
    trainer = make_trainer(llama(), tmp_path)
    trainer.train()
    [entry] = la.report().symbols
    assert trainer.state.total_flos == 14 and entry.kernel_calls == 2
    assert entry.reason == f"Trainer.floating_point_ops is left alone: {__name__} has replaced it"


class Base:
    def value(self):
        return 1


class Owner(Base):
    def value(self):
        if not self:
            raise ValueError
        return super().value() + abs(-2)


@pytest.fixture
def rewritten():
    rewrites = Rewrites()
    yield lambda *shortcuts: rewrites.rewrite(Owner.value, __name__, functools.partial(insert_shortcuts, shortcuts))
    rewrites.restore()


def test_a_shortcut_keeps_the_rest_of_the_code_and_its_lines(rewritten):
    source, owner = inspect.getsource(Owner.value), Owner()
    rewritten(Shortcut("abs(-2)", "getattr(self, 'quick', None)"))
    assert owner.value() == 3
    owner.quick = 10
    assert owner.value() == 11
    assert inspect.getsource(Owner.value) == source
    with pytest.raises(ValueError) as caught:
        Owner.value(None)
    assert str(caught.traceback[-1].statement).strip() == "raise ValueError"


def test_changed_or_unreadable_code_is_not_rewritten(rewritten, monkeypatch):
    code, shortcut = Owner.value.__code__, Shortcut("abs(-2)", "10")
    with pytest.raises(NotRecognised, match="has changed its code"):
        rewritten(shortcut, Shortcut("abs(-3)", "3"))
    assert Owner().value() == 3
    monkeypatch.setattr(Owner.value, "__code__", code.replace(co_firstlineno=Base.value.__code__.co_firstlineno))
    with pytest.raises(NotRecognised, match="not the code that runs"):
        rewritten(shortcut)
    monkeypatch.setattr(Owner.value, "__code__", code.replace(co_filename="<gone>"))
    with pytest.raises(NotRecognised, match="cannot be read"):
        rewritten(shortcut)


@pytest.mark.parametrize(
    "line",
    [
        "model(**inputs)",
        "self.reference_model(**inputs)",
        "self.beta = 0.5",
        "inputs['labels'] = None",
        "outputs.entropy.mul_(2)",
        "scale *= 2",
        "self._metrics['mean'].append(outputs.logits.mean().item())",
        "if scale: return 0",
        "super().log()",
    ],
)
def test_lines_that_may_do_more_than_log_are_not_deferred(line):
    def method(line):
        source = f"def f(self, model, inputs):\n loss, scale, outputs = model()\n {line}\n return loss"
        return ast.parse(source).body[0]

    metrics.defer_logging(method("self._metrics['mean'].append(outputs.entropy.mean().item())"))
    with pytest.raises(NotRecognised):
        metrics.defer_logging(method(line))


def test_lines_that_log_nothing_are_not_deferred():
    """GKD's last line frees memory for backward."""
    [method] = ast.parse("def f(self, model):\n loss = model()\n empty_cache()\n return loss").body
    with pytest.raises(NotRecognised):
        metrics.defer_logging(method)


@pytest.fixture
def in_epoch():
    with walks.epoch(True):
        yield


def _move_to_the_end(model):
    model[0].add_module("0", model[0]._modules.pop("0"))


def _move_to_the_next_parent(model):
    model[1]._modules = {"moved": model[0]._modules.pop("1"), **model[1]._modules}


EDITS = {
    "swapped": lambda model: model[0].__setitem__(0, nn.Linear(2, 2).eval()),
    "deleted": lambda model: model[0].__delitem__(0),
    "reordered": _move_to_the_end,
    "moved": _move_to_the_next_parent,
    "a leaf gets a child": lambda model: model[0][0].add_module("child", nn.Embedding(2, 2).eval()),
    "parametrised": lambda model: nn.utils.parametrizations.weight_norm(model[0][0]),
    "a new parameter": lambda model: setattr(model[1][0], "weight", nn.Parameter(torch.ones(2, 2))),
    "a new class": lambda model: setattr(model[1][0], "__class__", nn.Embedding),
    "a new dictionary": lambda model: setattr(model[1], "__dict__", vars(nn.Sequential(nn.Linear(2, 2)).eval())),
    "its own walk": lambda model: setattr(model[1], "named_modules", lambda *args: iter(())),
    "an attribute": lambda model: setattr(model[1][0], "flag", False),
    "a buffer": lambda model: model[1][0].register_buffer("flag", None),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_flat_list_follows_the_model(in_epoch, edit):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2)])
    assert walks.tree_of(model) is walks.tree_of(model) is not None
    EDITS[edit](model)
    assert [*map(id, walks.parameters(model) or model.parameters())] == [*map(id, model.parameters())]
    for found, test in [
        (walks.instances(model, nn.Embedding), lambda x: isinstance(x, nn.Embedding)),
        (walks.having(model, "flag"), lambda x: hasattr(x, "flag")),
    ]:
        assert [*filter(test, found)] == [*filter(test, model.modules())]
    assert walks.train(model) and all(x.training for x in model.modules())


def test_no_module_is_kept_after_training(tmp_path):
    activate_afresh("trainer")
    trainer = make_trainer(adapted(), tmp_path)
    trainer.train()
    layer = weakref.ref(trainer.model.get_decoder().layers[0])
    del trainer
    gc.collect()
    assert layer() is None


@pytest.mark.parametrize(
    "body",
    [
        "if isinstance(x, A): f(x)\n  else: g(x)",
        "if isinstance(x, A): f(x)\n  g(x)",
        "if isinstance(x, A) or x.flag: f(x)",
        "if not isinstance(x, A): f(x)",
        "if isinstance(model, A): f(x)",
        "if isinstance(x, A): f(x)\n return x",
    ],
)
def test_a_loop_that_may_need_other_modules_is_not_narrowed(body):
    def function(body):
        return ast.parse(f"def f(model):\n for x in model.modules():\n  {body}").body[0]

    reference_pass.narrow_loops(function("if isinstance(x, A) and x.flag: f(x)"))
    with pytest.raises(NotRecognised):
        reference_pass.narrow_loops(function(body))


def test_parameters_come_in_torchs_order_once_each(in_epoch):
    model = adapted()
    model.again, model.nothing = model.get_decoder().layers[0], None
    model.register_module("empty", None)
    model.get_decoder().norm.tied = model.get_input_embeddings().weight
    assert [*map(id, walks.parameters(model))] == [*map(id, model.parameters())]


def test_a_module_with_its_own_walk_is_left_to_it(in_epoch):
    class Hiding(nn.Linear):
        def named_modules(self, *args, **kwargs):
            return iter(())

    model = nn.Sequential(nn.Linear(2, 2), Hiding(2, 2))
    assert walks.parameters(model) is None and not walks.zero_grad(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_traced_module_is_left_to_torchs_walk(in_epoch):
    model = nn.Sequential(nn.Linear(2, 2), torch.jit.trace(nn.Linear(2, 2), torch.ones(2)))
    assert walks.parameters(model) is None and not walks.zero_grad(model)


def test_a_shared_module_gets_the_mode_that_its_last_parent_sets(in_epoch):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    shared = nn.Dropout()
    model = nn.Sequential(nn.Sequential(shared), Frozen(shared), nn.Sequential(shared))
    assert model.train() and shared.training
    assert walks.train(model) and shared.training


def test_a_model_that_was_given_to_apply_before_peft_wrapped_it(tmp_path):
    activate_afresh("none")
    la.apply(model := llama(), "trainer")
    make_trainer(peft.get_peft_model(model, peft.LoraConfig(r=4)), tmp_path).train()
    assert [entry.kernel_calls for entry in la.report().symbols if entry.kernel == "trainer"] == [2]
