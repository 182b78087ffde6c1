"""In a job of one length, saved activations stay in their graph's memory, and move out only if they are in the way."""

import copy
import gc
from unittest import mock

import pytest
import torch
import torch._dynamo.testing

from liger_autopatch.graphs import captures, policy, runs
from liger_autopatch.graphs.holding import Holding, watch_optimizers
from liger_autopatch.graphs.pool import SavedMemory, pools
from tests.graphs.harness import (
    EVERYTHING,
    LIGHT,
    assert_like_eager,
    dense,
    gradients,
    graphs,
    model_of,
    reasons,
    replays,
    step,
    warm_up,
)
from tests.graphs.test_sharded import fsdp2, only_loss
from tests.habits.harness import with_lora
from tests.integrations.loops import train


@pytest.fixture(autouse=True)
def moved(monkeypatch):
    """Has an item for each replay whose activations were moved out. Three layers make two runs."""
    monkeypatch.setattr(policy, "CHEAP_TO_PAD", 0)
    monkeypatch.setattr(runs, "MOST_LAYERS", 2)
    found, move_out = [], SavedMemory.move_out
    with mock.patch.object(SavedMemory, "move_out", lambda self: found.extend(self.held[:1]) or move_out(self)):
        yield found


def is_holding():
    gc.collect()
    return any(pool.scratch.held_bytes for pool in pools.values())


def two_steps(model):
    return [step(model, dense(seed=seed)) for seed in (5, 6)]


def after_warm_up(moved, script):
    def whole(model):
        warm_up(model)
        moved.clear()
        return script(model), gradients(model)

    return whole


@pytest.mark.parametrize(
    "make",
    [
        lambda: model_of(layers=3),
        lambda: model_of("qwen3", layers=3, use_cache=True),
        lambda: with_lora(model_of(layers=3), lora_dropout=0.2),
    ],
    ids=["runs", "a cache", "dropout"],
)
def test_a_training_step_moves_nothing(make, moved):
    _kept = assert_like_eager(after_warm_up(moved, two_steps), make(), 9, EVERYTHING)
    assert is_holding() and not moved


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_three_forward_passes_before_backward(order, moved):
    def script(model):
        losses = [model(**dense(seed=seed)).loss for seed in (5, 6, 7)]
        return [torch.autograd.grad(losses[at], list(model.parameters())) for at in order]

    assert_like_eager(after_warm_up(moved, script), model_of(layers=3), 12, f"{LIGHT},swiglu,rope")
    assert len(moved) == (4 if order[0] == 2 else 6)


def test_a_retained_graph_is_right_after_other_steps(moved):
    def script(model):
        loss = model(**dense(seed=5)).loss
        loss.backward(retain_graph=True)
        found = gradients(model), step(model, dense(seed=6))
        loss.backward()
        return found

    assert_like_eager(after_warm_up(moved, script), model_of(layers=3), 9, f"{LIGHT},swiglu")
    assert len(moved) == 2


def test_a_forward_pass_that_is_dropped_moves_nothing(moved):
    script = after_warm_up(moved, lambda model: [model(**dense(seed=seed)).loss.detach() for seed in (5, 6)])
    assert_like_eager(script, model_of(layers=3), 9)
    assert not moved


def test_graphs_that_were_captured_earlier_run_between_forward_and_backward(moved):
    def script(model):
        with torch.no_grad():
            for _ in range(3):
                model(**dense())
        warm_up(model)
        moved.clear()
        loss = model(**dense(seed=5)).loss
        with torch.no_grad():
            reference = model(**dense(seed=6)).loss
        (loss * reference).backward()
        return gradients(model)

    _kept = assert_like_eager(script, model_of(layers=3), 12)
    assert len(moved) == 2 and is_holding()


def evaluate(model):
    with torch.no_grad():
        return model.eval()(**dense()).loss


def with_a_hook(model):
    with model.model.layers[0].mlp.register_forward_hook(lambda module, args, result: result * 2):
        return step(model, dense())


OTHER_CALLS = {
    "another length": lambda model: step(model, dense(9)),
    "fewer rows": lambda model: step(model, dense(rows=1)),
    "a hook": with_a_hook,
    "an evaluation": evaluate,
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_the_memory_is_given_back_for_a_call_that_needs_its_own(name):
    def script(model):
        warm_up(model)
        loss = model(**dense(seed=5)).loss
        other = OTHER_CALLS[name](model)
        loss.backward()
        return other, gradients(model)

    _kept = assert_like_eager(script, model_of(layers=3), 6)
    assert not is_holding()


@pytest.mark.parametrize(("replays_a_release", "holds_again"), [(1, True), (100, False)])
def test_graphs_hold_again_only_if_they_had_repaid_their_capture(replays_a_release, holds_again, monkeypatch):
    def script(model):
        return [step(model, dense(seed=seed, rows=1 if seed == 4 else 2)) for seed in range(7)]

    monkeypatch.setattr(policy, "REPLAYS_A_RELEASE", replays_a_release)
    _kept = assert_like_eager(script, model_of(layers=3), 12)
    assert is_holding() == holds_again


def test_a_job_that_gains_only_by_holding_is_replayed_again_after_an_early_evaluation(device, monkeypatch):
    def script(model):
        found = warm_up(model)
        evaluate(model)
        return found + [step(model.train(), dense(seed=seed)) for seed in range(7)]

    device.timed = lambda work: (work(), policy.Timing(cpu=1.2, gpu=1.0))
    monkeypatch.setattr(policy, "REPLAYS_A_RELEASE", 2)
    _kept = assert_like_eager(script, model_of(layers=3), 3 + 2 * 3)
    assert is_holding()


def test_one_models_evaluation_does_not_stop_the_next_model_from_holding():
    def script(model):
        warm_up(first := copy.deepcopy(model))
        evaluate(first)
        return warm_up(model)

    _kept = assert_like_eager(script, model_of(layers=3), None)
    assert is_holding()


def test_runs_that_may_no_longer_hold_are_formed_again_at_once(monkeypatch):
    def script(model):
        warm_up(model)
        evaluate(model)
        found = [step(model.train(), dense(seed=seed)) for seed in range(3)]
        counts.append(replays())
        found.append(step(model, dense()))
        counts.append(replays())
        return found

    model, counts = model_of(layers=6), []
    model.model.layers.requires_grad_(False)
    monkeypatch.setattr(runs, "FIRST_LAYERS", 6)
    monkeypatch.setattr(runs, "MOST_LAYERS", 6)
    monkeypatch.setattr(runs, "MOST_BYTES", 6 * model.get_input_embeddings()(dense()["input_ids"]).nbytes)
    assert_like_eager(script, model, None)
    assert counts[-1] - counts[-2] == 6


def test_a_reentrant_checkpoint_holds_nothing():
    _kept = assert_like_eager(warm_up, model_of(layers=3, checkpointing=True), 6)
    assert not is_holding()


def test_activations_are_copied_where_the_gpu_has_no_room_to_hold_them(monkeypatch):
    monkeypatch.setattr(policy, "holding_budget", lambda total, peak: 0)
    monkeypatch.setattr(policy, "memory_budget", lambda total, peak: 2**30)
    _kept = assert_like_eager(warm_up, model_of(layers=3), 3)
    assert not is_holding()


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(("spare", "holds"), [(2, True), (-2, False)])
def test_activations_are_held_only_if_gradients_and_an_optimizers_temporaries_fit(spare, holds, accumulates, device):
    """Under accumulation the gradients are among what is allocated already."""

    def script(model):
        for seed in range(4):
            if not accumulates:
                model.zero_grad()
            model(**dense(seed=seed)).loss.backward()
        return gradients(model)

    model = model_of(layers=3)
    peak = (1000 + (1 if accumulates else 2) * sum(x.nbytes for x in model.parameters())) / 1.05 + spare
    device.allocated, device.peak = lambda: 1000, lambda: peak
    _kept = assert_like_eager(script, model, 6)
    assert is_holding() == holds


@pytest.mark.parametrize(("fused", "spare", "holds"), [(True, 2, True), (True, -2, False), (False, 2, False)])
def test_a_fused_optimizer_needs_no_room_for_temporaries(fused, spare, holds, device):
    def script(model):
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01, fused=fused), []
        for seed in range(4):
            found.append(step(model, dense(seed=seed)))
            optimizer.step()
        return found

    model = model_of(layers=3)
    device.allocated, device.peak = lambda: 1000, lambda: 1000 + sum(x.nbytes for x in model.parameters()) + spare
    _kept = assert_like_eager(script, model, 6)
    assert is_holding() == holds


@pytest.mark.parametrize(("spare", "holds"), [(2, True), (-2, False)])
def test_a_new_gradient_needs_room_beside_the_one_that_it_is_added_to(spare, holds, device):
    def script(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
        for seed in range(4):
            optimizer.zero_grad(set_to_none=False)
            model(**dense(seed=seed)).loss.backward()
            optimizer.step()
        return gradients(model)

    model = model_of(layers=3)
    device.allocated, device.peak = lambda: 1000, lambda: 1000 + max(x.nbytes for x in model.parameters()) + spare
    _kept = assert_like_eager(script, model, 6)
    assert is_holding() == holds


def test_a_scripts_own_optimizer_may_have_any_groups():
    class Several(torch.optim.Optimizer):
        def step(self):
            pass

    def script(model):
        optimizer = Several(model.parameters(), {})
        optimizer.param_groups = [optimizer.param_groups]
        return [(step(model, dense(seed=seed)), optimizer.step()) for seed in range(3)]

    _kept = assert_like_eager(script, model_of(layers=3), 3)
    assert is_holding()


def test_an_optimizers_step_still_compiles_as_one_graph():
    watch_optimizers()
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    compiler = torch._dynamo.testing.CompileCounter()
    torch.compile(lambda: optimizer.step(), backend=compiler)()
    assert compiler.frame_count == 1 and weight.tolist() == [0.75] * 3


@pytest.fixture
def limit(device, monkeypatch):
    """Leaves room for the activations of a model's first layers, and sets the CPU's time as a multiple of the GPU's."""

    def measure(self, layer, allocated, stock=Holding.measure):
        stock(self, layer, 1000 * (layer.self_attn.layer_idx + 1))

    def set_limit(model, room, cpu, models=1):
        peak = (1000 * room + 500 + 2 * models * sum(x.nbytes for x in model.parameters())) / 1.05
        device.peak, device.timed = lambda: peak, lambda work: (work(), policy.Timing(cpu, gpu=1.0))
        return model

    monkeypatch.setattr(Holding, "measure", measure)
    return set_limit


def holding_layers(model):
    holding = {layer for each in captures._all for layer in each.holding}
    return [at for at, layer in enumerate(model.get_decoder().layers) if layer in holding]


@pytest.mark.parametrize(("room", "held"), [(0, 0), (1, 0), (2, 2), (3, 2), (5, 4), (6, 6)])
def test_the_first_runs_hold_as_far_as_they_fit_and_the_others_copy(room, held, limit, moved):
    model = assert_like_eager(after_warm_up(moved, two_steps), limit(model_of(layers=6), room, cpu=2.5), 3 * 6)
    assert holding_layers(model) == list(range(held)) and not moved


@pytest.mark.parametrize(
    ("room", "cpu", "held", "replayed"),
    [(4, 1.3, 4, 4), (5, 1.9, 4, 4), (2, 1.2, 2, 2), (2, 1.9, 2, 4), (0, 1.4, 0, 4), (6, 1.3, 6, 6)],
)
def test_the_last_layers_run_eagerly_if_the_first_keep_the_gpu_busy(room, cpu, held, replayed, limit, moved):
    model = assert_like_eager(after_warm_up(moved, two_steps), limit(model_of(layers=6), room, cpu), 3 * replayed)
    assert holding_layers(model) == list(range(held)) and not moved
    assert graphs() == replayed and (replayed == 6 or policy.BUSY in reasons())


@pytest.mark.parametrize(("cpu", "replayed"), [(2.4, 6), (2.5, 8)])
def test_no_layer_runs_eagerly_if_backward_would_wait_longer_than_copying_takes(cpu, replayed, limit):
    assert_like_eager(warm_up, limit(model_of(layers=8), room=2, cpu=cpu), replayed)


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_a_pass_of_held_copied_and_eager_layers_is_right_after_other_calls(name, limit):
    def script(model):
        warm_up(model)
        held.append(holding_layers(model))
        losses = [model(**dense(seed=seed)).loss for seed in (5, 6)]
        other = OTHER_CALLS[name](model)
        sum(losses).backward()
        return other, gradients(model), two_steps(model.train())

    held = []
    assert_like_eager(script, limit(model_of(layers=6), room=2, cpu=1.9), None)
    assert held == [[], [0, 1]]


def test_dropped_layers_do_not_change_which_layers_hold(limit):
    def script(model):
        found = warm_up(model)
        model.get_decoder().layerdrop = 0.3
        return found + [step(model, dense(seed=seed)) for seed in range(6)]

    model = limit(model_of("opt", layers=6, dropout=0.0), room=4, cpu=1.3)
    assert holding_layers(assert_like_eager(script, model, None)) == [0, 1, 2, 3]


def test_two_models_that_take_turns_each_replay_their_first_layers(limit):
    def script(model):
        other = copy.deepcopy(model)
        return [step(each, dense()) for each in (model, other) * 3 + (other, model)]

    model = limit(model_of(layers=6), room=2, cpu=1.9, models=2)
    assert holding_layers(assert_like_eager(script, model, 4 * 4)) == [0, 1]


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(("room", "held"), [(2, 0), (3, 3)])
def test_sharded_layers_all_hold_or_all_copy(room, held, limit, moved):
    def script(model):
        found = train(fsdp2(model), only_loss, [dense()] * 4)
        moved.clear()
        before = replays()
        found = found, train(model, only_loss, [dense()] * 2)
        counts.append(replays() - before)
        return found

    counts = []
    model = assert_like_eager(script, limit(model_of(layers=3), room, cpu=1.9), None)
    assert len(holding_layers(model)) == held and not moved and counts == [0, 2 * 3]


@pytest.mark.usefixtures("one_rank")
def test_frozen_sharded_layers_share_one_graph():
    model = model_of(layers=4, tie_word_embeddings=False)
    model.model.requires_grad_(False)
    _kept = assert_like_eager(lambda model: train(fsdp2(model), only_loss, [dense()] * 5), model, None)
    assert graphs() == 1


def test_the_other_weights_of_a_scripts_wrapper_need_no_room(limit):
    class Distilling(torch.nn.Module):
        def __init__(self, student):
            super().__init__()
            self.student, self.teacher = student, copy.deepcopy(student)

        def forward(self, **batch):
            return self.student(**batch)

    model = assert_like_eager(lambda model: warm_up(Distilling(model)), limit(model_of(layers=3), 3, cpu=3), 3)
    assert holding_layers(model) == [0, 1, 2]


@pytest.mark.parametrize(
    "make",
    [lambda: torch.nn.Parameter(torch.eye(3).to_sparse()), lambda: torch.nn.LazyLinear(3)],
    ids=["sparse", "lazy"],
)
def test_a_model_may_have_weights_that_are_not_plain_memory(make):
    def script(model):
        model.extra = make()
        return warm_up(model)

    _kept = assert_like_eager(script, model_of(layers=3), 3)
    assert is_holding()
