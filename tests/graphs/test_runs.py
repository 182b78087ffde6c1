"""Neighbouring layers are replayed as one run, unless anything could come between their calls."""

import concurrent.futures
import sys
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from liger_autopatch.core import _torch
from liger_autopatch.graphs import capture, loop, policy, runs
from tests.batch import harness as unpad
from tests.graphs.harness import (
    EVERYTHING,
    LIGHT,
    assert_like_eager,
    dense,
    gradients,
    graphs,
    model_of,
    step,
    warm_up,
)
from tests.graphs.test_changes import CHANGES
from tests.habits.harness import with_lora

CHECKPOINTING = pytest.mark.parametrize("checkpointing", [None, False], ids=["kept", "checkpointed"])
PLAIN_LOOP = pytest.mark.skipif(transformers.__version__ < "5", reason="this model's loop collects hidden states")


@pytest.fixture
def lengths(monkeypatch):
    """The number of layers in each run that is replayed. A capture's check replays it once more."""
    monkeypatch.setattr(runs, "FIRST_LAYERS", runs.MOST_LAYERS)
    found, forward = [], capture.Capture.forward
    with mock.patch.object(
        capture.Capture, "forward", lambda *args: found.append(len(args[1].layers)) or forward(*args)
    ):
        yield found


def last_steps(lengths, count=1, before=lambda model: None):
    def script(model):
        found = warm_up(model)
        before(model)
        for seed in range(count):
            lengths.clear()
            found.append(step(model, dense(7, seed)))
        return found

    return script


@pytest.mark.parametrize("checkpointing", [None, False])
@pytest.mark.parametrize("family", ["llama", "qwen3", pytest.param("bert", marks=PLAIN_LOOP)])
def test_a_run_is_one_graph_for_each_direction(family, checkpointing, lengths):
    _kept = assert_like_eager(last_steps(lengths), model_of(family, 3, checkpointing), 6, EVERYTHING)
    assert lengths == [3] and graphs() == 2


@CHECKPOINTING
def test_a_run_is_one_autograd_node(checkpointing, lengths):
    def script(model):
        warm_up(model)
        nodes, pending = set(), [model(**dense()).loss.grad_fn]
        while pending:
            nodes.add(node := pending.pop())
            pending += {edge for edge, _ in node.next_functions if edge is not None} - nodes
        counts.append(sum(type(node).__name__ == "ReplayBackward" for node in nodes))

    counts = []
    assert_like_eager(script, model_of(layers=3, checkpointing=checkpointing), 6)
    assert counts == [0, 1]


@CHECKPOINTING
def test_a_run_on_one_row_of_real_tokens(checkpointing, lengths):
    def script(model):
        batches = [("11111111", "111" + "1" * more + "0" * (5 - more)) for more in (0, 1, 3, 2)]
        return [unpad.step(model, unpad.padded(rows, seed), unpad.trainers_loss) for seed, rows in enumerate(batches)]

    model = with_lora(model_of(layers=3, checkpointing=checkpointing))
    assert_like_eager(script, model, 6, f"{LIGHT},attention,unpad")
    assert set(lengths) == {3} and unpad.skips() == 4


def test_a_reentrant_checkpoint_has_a_run_only_in_its_first_pass(lengths):
    assert_like_eager(last_steps(lengths), model_of(layers=2, checkpointing=True), 8)
    assert lengths == [2, 1, 1]


def test_runs_are_bounded_in_layers_and_in_bytes(lengths, monkeypatch):
    model = model_of(layers=5, checkpointing=False)
    monkeypatch.setattr(runs, "MOST_LAYERS", 3)
    assert_like_eager(last_steps(lengths), model, 10)
    assert lengths == [3, 2]
    monkeypatch.setattr(runs, "FIRST_LAYERS", 1)
    assert_like_eager(last_steps(lengths), model, 10)
    assert lengths == [1, 2, 2]
    monkeypatch.setattr(runs, "FIRST_LAYERS", 3)
    monkeypatch.setattr(runs, "MOST_BYTES", 5 * sum(x.nbytes for x in model.model.layers[0].parameters()) // 2)
    assert_like_eager(last_steps(lengths), model, 10)
    assert lengths == [2, 2, 1]


def test_a_run_is_formed_again_for_much_larger_batches(lengths, monkeypatch):
    def script(model):
        with torch.no_grad():
            return [model(**dense(length)).loss for length in (2, 48, 48, 48, 48, 48)]

    monkeypatch.setattr(runs, "MOST_BYTES", 2**13)
    assert_like_eager(script, model_of(layers=3), 8)
    assert set(lengths) == {1}


@PLAIN_LOOP
def test_layers_with_other_masks_are_in_other_runs(lengths):
    kinds = ["sliding_attention"] * 2 + ["full_attention"] * 2
    assert_like_eager(last_steps(lengths), model_of("gemma3_text", 4, layer_types=kinds), 8, f"{LIGHT},attention")
    assert lengths == [2, 2]


def test_dropout_and_a_cache_with_gradients_keep_layers_single(lengths):
    for model in (with_lora(model_of(layers=2), lora_dropout=0.2), model_of(layers=2, use_cache=True)):
        assert_like_eager(last_steps(lengths), model, 4)
        assert lengths == [1, 1]


@CHECKPOINTING
def test_the_layers_of_a_run_may_train_different_weights(checkpointing, lengths):
    model = model_of(layers=3, checkpointing=checkpointing)
    model.get_input_embeddings().requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    model.model.layers[2].mlp.requires_grad_(False)
    assert_like_eager(last_steps(lengths), model, 6)
    assert lengths == [3]


class _SecondLayer:
    """Makes the changes that are written for a model's first layer reach its second."""

    def __init__(self, model):
        self.whole, self.model = model, mock.Mock(layers=model.model.layers[1:])

    def __getattr__(self, name):
        return getattr(self.whole, name)


@CHECKPOINTING
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_the_middle_of_a_run(name, checkpointing, lengths, monkeypatch):
    def change(model):
        old.append([weight.data for weight in model.parameters()])
        CHANGES[name][0](_SecondLayer(model))

    old = []
    if name == "to":  # In bf16, bucket padding would change the rounding.
        monkeypatch.setattr(policy, "CHEAP_TO_PAD", 0)
    assert_like_eager(last_steps(lengths, 3, change), model_of(layers=3, checkpointing=checkpointing), None)
    assert sum(lengths) >= 2


@CHECKPOINTING
def test_a_hook_sees_and_changes_what_passes_between_two_layers(checkpointing, lengths):
    def script(model):
        seen = []

        def hook(layer, args):
            if _torch.current_backward() == -1:  # Some releases of transformers run hooks again in a recomputation.
                args[0].data.mul_(2)
                args[0].register_hook(seen.append)

        return last_steps(lengths, 3, lambda model: model.model.layers[1].register_forward_pre_hook(hook))(model), seen

    assert_like_eager(script, model_of(layers=3, checkpointing=checkpointing), 3 + 2 * 3)
    assert lengths == [1, 1, 1]


@CHECKPOINTING
def test_a_loop_that_ends_in_the_middle_of_a_run(checkpointing, lengths):
    def script(model):
        warm_up(model)
        calls = []
        model.model.layers[2].mlp.up_proj.weight.register_hook(calls.append)
        model.config.num_hidden_layers = 2
        return [step(model, dense(9, seed)) for seed in range(4)], len(calls)

    assert_like_eager(script, model_of(layers=3, checkpointing=checkpointing), 3 + 3 * 2)
    assert lengths[-2:] == [1, 1]


def test_a_later_layer_that_stops_being_checkpointed(lengths):
    def change(model):
        model.model.layers[1].gradient_checkpointing = False

    assert_like_eager(last_steps(lengths, 4, change), model_of(layers=3, checkpointing=False), None)
    assert lengths == [1, 1, 1]


def test_a_checkpoint_function_of_the_scripts_own_gets_a_true_input(lengths):
    def script(model):
        def keeping(forward, hidden):
            hidden.retain_grad()
            kept.append(hidden)
            return torch.utils.checkpoint.checkpoint(forward, hidden, use_reentrant=False)

        kept = []
        warm_up(model)
        model.model.layers[1]._gradient_checkpointing_func = keeping
        return step(model, dense(9)), kept[0].grad

    assert_like_eager(script, model_of(layers=3, checkpointing=False), 3 + 1)


class Streaming(nn.ModuleList):
    def __iter__(self):
        for layer in super().__iter__():
            layer.mlp.up_proj.weight.data.mul_(1.1)
            yield layer

    def __getitem__(self, index):
        return self if isinstance(index, slice) else super().__getitem__(index)


def test_a_container_that_runs_code_between_layers(lengths):
    def script(model):
        with torch.no_grad():
            found = [model(**dense()).loss for _ in range(3)]
            model.model.layers = Streaming(model.model.layers)
            return found + [model(**dense()).loss for _ in range(3)]

    assert_like_eager(script, model_of(layers=2), 2 + 2 * 2)
    assert lengths[-2:] == [1, 1]


def test_a_loop_of_the_scripts_own_keeps_layers_single(lengths):
    def script(model):
        for _ in range(3):
            hidden = model.get_input_embeddings()(dense()["input_ids"])
            tables = model.model.rotary_emb(hidden, torch.arange(7, device=hidden.device)[None])
            for layer in model.model.layers:
                hidden = layer(hidden, position_embeddings=tables)
            hidden.sin().sum().backward()
        return gradients(model)

    assert_like_eager(script, model_of(layers=2), 2)
    assert set(lengths) == {1}


@CHECKPOINTING
def test_a_second_derivative_and_two_backward_passes(checkpointing, lengths):
    def script(model):
        warm_up(model)
        loss, weights = model(**dense()).loss, list(model.model.layers.parameters())
        loss.backward(retain_graph=True)
        sum(grad.square().sum() for grad in torch.autograd.grad(loss, weights, create_graph=True)).backward()
        return gradients(model)

    assert_like_eager(script, model_of(layers=2, checkpointing=checkpointing, attn_implementation="eager"), 4)
    assert set(lengths) == {2}


@pytest.mark.parametrize("is_replaced", [True, False], ids=["replaced", "edited before a second derivative"])
def test_checkpointed_layers_are_recomputed_from_their_own_inputs_after_weights_change(is_replaced, lengths):
    def script(model):
        warm_up(model)
        loss, weights = model(**dense()).loss, list(model.model.layers.parameters())
        for weight in weights:
            weight.data = weight.data * 1.5 if is_replaced else weight.data.mul_(1.5)
        return torch.autograd.grad(loss, weights, create_graph=not is_replaced)

    assert_like_eager(script, model_of(layers=3, checkpointing=False, attn_implementation="eager"), 6)
    assert set(lengths) == {3}


@CHECKPOINTING
def test_forward_passes_of_two_sizes_before_backward(checkpointing, lengths):
    def script(model):
        for seed in range(4):
            model.zero_grad()
            (model(**dense(5 + seed, seed)).loss + model(**dense(20 - seed, seed)).loss).backward()
        return gradients(model)

    assert_like_eager(script, model_of(layers=3, checkpointing=checkpointing), 18)
    assert set(lengths) == {3}


@CHECKPOINTING
@pytest.mark.parametrize("is_steady", [False, True])
def test_threads_share_a_run(checkpointing, is_steady, lengths, monkeypatch):
    def of_batch(model, seed):
        return torch.autograd.grad(model(**dense(seed=seed)).loss, list(model.parameters()))

    def script(model):
        warm_up(model)
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            return list(threads.map(of_batch, [model] * 12, range(12)))

    monkeypatch.setattr(policy, "CHEAP_TO_PAD", 0 if is_steady else policy.CHEAP_TO_PAD)
    assert_like_eager(script, model_of(layers=3, checkpointing=checkpointing), None, "replay")
    assert 3 in lengths


LOOPS = {
    "hidden = layer(hidden)": True,
    "hidden = layer(hidden, masks[kinds[at]], mask=None if at is None else masks, **more)": True,
    "mask = masks if kinds[at] == 0 else None; hidden = layer(hidden, mask)": True,
    "hidden = layer(hidden)[0]": False,
    "hidden = layer(hidden); kept = hidden": False,
    "kept = hidden; hidden = layer(kept)": False,
    "kinds += (hidden,); hidden = layer(hidden)": False,
    "masks[0] = hidden; hidden = layer(hidden)": False,
    "len(kinds); hidden = layer(hidden)": False,
    "hidden = layer(hidden + hidden)": False,
    "hidden = layer(hidden); len(kinds)": False,
    "layer.last = layer(hidden)": False,
    "hidden = layer(hidden)\n  if at: break": False,
    "if at == 0: hidden = layer(hidden)\n  else: masks.append(hidden)": False,
    "if at: continue\n  hidden = layer(hidden)": False,
}


@pytest.mark.parametrize("body", LOOPS)
def test_which_loops_are_plain(body):
    def layer(*_, **__):
        frame = sys._getframe(1)
        found.append(loop._is_plain_loop(frame.f_code, frame.f_lasti))
        return "x"

    found, names = [], {}
    exec(f"def run(layers, hidden, masks, kinds, **more):\n for at, layer in enumerate(layers):\n  {body}", names)
    for _ in range(20):  # Python specialises code that has run a few times.
        names["run"]([layer], "x", [0], (0,))
    assert set(found) == {LOOPS[body]}
