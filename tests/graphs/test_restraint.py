"""Graphs are captured only where they pay, are counted and freed, and a capture that goes wrong costs one warning."""

import functools
import gc
import inspect
import weakref

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.core.dispatch.patched import PATCHED
from liger_autopatch.graphs import capture, captures, pattern, policy, runs
from liger_autopatch.graphs.pool import pools
from tests.graphs.harness import (
    LIGHT,
    assert_like_eager,
    dense,
    entries,
    gradients,
    graphs,
    model_of,
    reasons,
    replays,
    step,
    warm_up,
)
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls


def five_steps(model, length=7):
    return [step(model, dense(length, seed)) for seed in range(5)]


def test_it_can_be_left_out():
    activate_afresh("all,-replay")
    warm_up(model_of())
    assert not entries() and not pools


@pytest.mark.parametrize("checkpointing", [None, False])
def test_a_busy_gpu_is_timed_once_and_then_refused_before_any_guard_is_checked(checkpointing, device, monkeypatch):
    timed, planned, spec_of = [], [], pattern.GraphSpec.of
    device.timed = lambda work: (timed.append(1) or work(), policy.Timing(cpu=1.0, gpu=2.0))
    monkeypatch.setattr(pattern.GraphSpec, "of", lambda *args: planned.append(1) or spec_of(*args))
    assert_like_eager(five_steps, model_of(checkpointing=checkpointing), 0)
    assert (len(timed), len(planned)) == (1, 2) and policy.BUSY in reasons() and not pools


def test_calls_that_take_new_memory_give_no_timing(device):
    device.timed = lambda work: (work(), None)
    assert_like_eager(five_steps, model_of(), 0)
    assert reasons() == policy.NEW


@pytest.mark.parametrize("checkpointing", [None, False])
def test_a_job_of_one_length_gets_no_bucket_padding_until_another_comes(checkpointing, monkeypatch):
    sizes, original = [], captures.Captures.capture
    monkeypatch.setattr(policy, "CHEAP_TO_PAD", 0)
    monkeypatch.setattr(captures.Captures, "capture", lambda *args: sizes.append(args[4]) or original(*args))
    lengths = (7, 7, 7, 7, 9, 11, 7)
    assert_like_eager(lambda m: [step(m, dense(n, n)) for n in lengths], model_of(checkpointing=checkpointing), 4)
    assert sizes == [7, 16]


def test_a_full_gpu_gets_no_graph(device):
    device.memory = lambda: (2**30, 2**30)
    assert_like_eager(five_steps, model_of(), 0)
    assert policy.NO_ROOM in reasons()


def test_graphs_and_their_memory_level_off():
    activate_afresh("replay")
    model, held = model_of(layers=2, checkpointing=False), []
    for seed in range(40):
        step(model, dense(3 + seed * 7 % 45, seed))
        held.append((graphs(), entries()[0].graph_bytes))
    assert held[15] == held[-1] and held[-1][0] == 3 * 2 and held[-1][1] > 0
    assert "6 graphs in" in str(la.report())


@pytest.mark.parametrize("checkpointing", [None, False])
def test_a_replay_counts_the_kernels_inside_it(checkpointing):
    counts = []
    for kernels in ("all,-replay", "all"):
        activate_afresh(kernels)
        five_steps(model_of(checkpointing=checkpointing))
        calls = kernel_calls(la.report())
        counts.append([calls["rms_norm"], calls["rope"], calls["residual_norm"], la.report().layers[0].planned_calls])
    assert counts[1] == counts[0] and all(counts[0]) and replays() == 3


@pytest.mark.parametrize("ending", ["deactivate", "the model goes"])
def test_graphs_are_freed(ending):
    activate_afresh(LIGHT)
    warm_up(model := model_of())
    [pool], weight = map(weakref.ref, pools.values()), weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    if ending == "deactivate":
        la.deactivate()
    else:
        del model
    gc.collect()
    assert pool() is None and graphs() == 0 and (weight() is None) == (ending != "deactivate")


def fail_captures(monkeypatch, fail):
    """`fail(call)` runs inside each capture of a forward pass, and not in its warm-up."""
    forward = capture.Capture._forward

    def failing(self, call, leaves):
        ends = forward(self, call, leaves)
        if not self.pool.may_allocate:
            fail(call)
        return ends

    monkeypatch.setattr(capture.Capture, "_forward", failing)


@pytest.mark.parametrize("checkpointing", [None, False])
def test_a_capture_that_fails_costs_one_warning(checkpointing, monkeypatch, capsys):
    fail_captures(monkeypatch, lambda call: call.args[1].sum().item())
    assert_like_eager(five_steps, model_of(layers=2, checkpointing=checkpointing), 0)
    assert capsys.readouterr().err.count("warning") == 1 and "its capture failed" in reasons() and graphs() == 0
    if DEVICE.type == "cuda":  # The allocator must know that the failed capture is over.
        cached = torch.empty(2**28, device=DEVICE).numel() and torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < cached


def test_a_capture_that_runs_out_of_memory_leaves_the_smaller_sizes(monkeypatch, capsys):
    def fail(call):
        if call.length > 16:
            raise torch.OutOfMemoryError("out of memory")

    fail_captures(monkeypatch, fail)
    assert_like_eager(lambda model: [five_steps(model, length) for length in (7, 40, 7)], model_of(), 3 + 5)
    assert capsys.readouterr().err.count("warning") == 1 and policy.NO_ROOM in reasons()


def test_a_wrong_first_replay_is_never_used(monkeypatch, capsys):
    monkeypatch.setattr("liger_autopatch.graphs.pool.BucketPadding.zeroed", lambda self, buffer: buffer.tensor + 1)
    assert_like_eager(five_steps, model_of(), 0)
    assert capsys.readouterr().err.count("warning") == 1 and "in its first replay, gradient" in reasons()


def test_other_random_numbers_stay_eager():
    assert_like_eager(five_steps, model_of(attention_dropout=0.2), 0)
    assert "random numbers" in reasons()


def test_only_the_first_layer_of_a_kind_is_warmed_up_and_checked(monkeypatch):
    checked = []
    monkeypatch.setattr(captures, "check", lambda capture, call: checked.append(call.args[0]))
    monkeypatch.setattr(runs, "MOST_LAYERS", 1)
    model = model_of(layers=3)
    model.model.layers[2].mlp.up_proj.requires_grad_(False)
    model = assert_like_eager(five_steps, model, 9)
    assert checked == [model.model.layers[0], model.model.layers[2]]


@pytest.mark.parametrize(("options", "regions"), [({}, 0), ({"determinism_check": "none"}, 2)])
def test_a_replayed_layer_opens_no_checkpointed_region(options, regions, monkeypatch):
    activate_afresh(LIGHT)
    model, opened, original = model_of(layers=2), [], pattern.outside_region
    model.gradient_checkpointing_enable({"use_reentrant": False, **options})
    warm_up(model)
    monkeypatch.setattr(pattern, "outside_region", lambda: opened.append(1) or original())
    step(model, dense(9))
    assert (replays(), len(opened)) == (4, regions)
    la.deactivate()
    assert inspect.unwrap(torch.utils.checkpoint.checkpoint, stop=lambda f: f in PATCHED) not in PATCHED


@pytest.mark.parametrize("checkpointing", [None, False])
def test_ddp(one_rank, checkpointing):
    def script(model):
        return five_steps(torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True))

    assert_like_eager(script, model_of(checkpointing=checkpointing), 3)


@pytest.mark.gpu
def test_it_stands_aside_under_the_scripts_own_capture():
    activate_afresh(LIGHT)
    model, ids = model_of().eval(), dense()["input_ids"]
    with torch.no_grad():
        for _ in range(3):
            expected = model.model(ids).last_hidden_state
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            hidden = model.model(ids).last_hidden_state
    graph.replay()
    torch.testing.assert_close(hidden, expected)
    assert replays() == 1


@pytest.mark.gpu
def test_a_real_gpu_gives_a_timing_unless_the_work_allocates():
    from liger_autopatch.graphs.cuda import CudaDevice

    device = CudaDevice(torch.device("cuda", 0))
    gc.collect()
    torch.cuda.empty_cache()
    found = [device.timed(lambda: torch.zeros(2**29, device=DEVICE).numel()) for _ in range(2)]
    assert found[0] == (2**29, None) and found[1][0] == 2**29 and min(found[1][1]) > 0


@pytest.mark.gpu
def test_freed_graphs_leave_no_large_block_behind(device):
    x = torch.ones(64, 64, device=DEVICE, dtype=torch.bfloat16)
    torch.addmm(x[0], x @ x, x)
    gc.collect()
    torch.cuda.empty_cache()
    before, scratch = torch.cuda.memory_reserved(), device.new_scratch()
    graph = scratch.capture(functools.partial(lambda own: (own.reserve(2**29), torch.addmm(x[0], x @ x, x)), scratch))
    assert scratch.bytes >= 2**29
    del graph, scratch
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 2**28


def test_the_trainer_is_replayed(tmp_path):
    from transformers import Trainer, TrainingArguments

    def script(model):
        rows = [{name: x[0].cpu() for name, x in dense(5 + seed, seed).items()} for seed in range(8)]
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
        options["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
        arguments = TrainingArguments(
            str(tmp_path), num_train_epochs=1, optim="sgd", learning_rate=0.1, save_strategy="no", **options
        )
        loss = Trainer(model, arguments, train_dataset=rows).train().training_loss
        return torch.tensor(loss), dict(model.named_parameters()), gradients(model)

    assert_like_eager(script, model_of(), 6)
