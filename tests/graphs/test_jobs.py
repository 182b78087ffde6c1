"""The jobs that are replayed give eager's losses, gradients and random numbers."""

from unittest import mock

import pytest
import torch
from transformers import ViTConfig, ViTModel

import liger_autopatch as la
from liger_autopatch.graphs import policy
from liger_autopatch.graphs.dropout import RandomInput
from tests.batch import harness as unpad
from tests.graphs.harness import (
    EVERYTHING,
    LIGHT,
    assert_close,
    assert_like_eager,
    dense,
    gradients,
    graphs,
    model_of,
    reasons,
    step,
)
from tests.habits.harness import with_lora
from tests.support.activation import activate_afresh
from tests.support.blocks import ran
from tests.support.compare import DEVICE, kernel_calls
from tests.support.graphs import Graph

LENGTHS = (7, 9, 11, 16, 5)  # All are in one bucket, and the first two are not replayed.
CHECKPOINTING = pytest.mark.parametrize("checkpointing", [None, False], ids=["kept", "checkpointed"])
HALF = 4 * torch.finfo(torch.bfloat16).eps


def changing_lengths(model):
    return [step(model, dense(length, seed)) for seed, length in enumerate(LENGTHS)]


@CHECKPOINTING
def test_changing_lengths_share_one_bucket(checkpointing):
    _kept = assert_like_eager(changing_lengths, model_of(layers=2, checkpointing=checkpointing), 6, EVERYTHING)
    assert graphs() == 2
    assert {"rms_norm", "rope", "swiglu", "residual_norm"} <= set(kernel_calls(la.report()))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only an emulated graph lists its work")
def test_a_recomputation_leaves_out_the_last_matmul():
    def matmuls(checkpointing):
        with mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay) as replay:
            assert_like_eager(changing_lengths, model_of(checkpointing=checkpointing), 3, EVERYTHING)
        work = [call.args[0].work for call in replay.call_args_list[-2:]]
        return [sum(str(each.args[0]).startswith(("aten.mm", "aten.addmm")) for each in graph) for graph in work]

    (forward, backward), (_, with_recomputation) = matmuls(None), matmuls(False)
    assert with_recomputation == backward + forward - 1


def test_reentrant_checkpointing_replays_both_of_its_runs():
    assert_like_eager(changing_lengths, model_of(checkpointing=True), 6)


@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_lora_dropout_draws_the_same_numbers_as_eager(checkpointing):
    model = with_lora(model_of(layers=2, checkpointing=checkpointing), lora_dropout=0.3)
    assert_like_eager(changing_lengths, model, 12 if checkpointing else 6, f"{LIGHT},lora,shared_input")


@pytest.mark.parametrize(
    ("mode", "checkpointing"), [(unpad.NEVER, None), (unpad.NEVER, False), (unpad.NEVER, True), (unpad.BACKWARD, False)]
)
def test_on_a_flat_row_a_graph_makes_eagers_bit_masks_from_one_seed(mode, checkpointing):
    batches = [("11111111", "0" * (5 - more) + "111" + "1" * more) for more in (0, 1, 3, 2)]

    def script(model):
        return [unpad.step(model, unpad.padded(rows, seed), unpad.MODES[mode]) for seed, rows in enumerate(batches)]

    model = with_lora(model_of(checkpointing=checkpointing), lora_dropout=0.3)
    with mock.patch.object(RandomInput, "draw", autospec=True, side_effect=RandomInput.draw) as draw:
        assert_like_eager(script, model, None, f"{LIGHT},attention,unpad,lora,shared_input,swiglu")
    assert {(call.args[0].rate, call.args[0].buffer.role) for call in draw.call_args_list} == {(None, ("seed", 0))}


@CHECKPOINTING
def test_autocast_over_fp32(checkpointing):
    def script(model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return changing_lengths(model)

    assert_like_eager(script, with_lora(model_of(checkpointing=checkpointing)), 3, EVERYTHING, HALF)


def test_bf16():
    assert_like_eager(changing_lengths, model_of().bfloat16(), 3, EVERYTHING, HALF)


def test_a_gradient_on_checkpointed_padding_computes_the_real_keys_again_with_their_dropout():
    def script(model, batch):
        torch.manual_seed(0)
        return {"loss": model(**batch).logits.square().mean()}

    found = []
    for kernels in (unpad.KERNELS, f"{unpad.KERNELS},replay"):
        activate_afresh(kernels)
        model = with_lora(model_of(layers=2, checkpointing=False), lora_dropout=0.3)
        found.append(unpad.step(model, unpad.padded(), script))
        assert "a gradient reaches" in unpad.reasons()
    assert_close(*found, 2e-5)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_backward_on_real_tokens_is_replayed_until_a_gradient_reaches_the_padding(family):
    def with_padding(model, batch):
        logits = model(**batch).logits
        return {"loss": logits.square().mean(), "logits": logits + 0}

    def script(model):
        scripts = [unpad.with_logits] * 4 + [with_padding]
        return [unpad.step(model, unpad.padded(seed=seed), each) for seed, each in enumerate(scripts)]

    dropouts = {"attention_probs_dropout_prob": 0.2, "hidden_dropout_prob": 0.2} if family == "bert" else {}
    assert_like_eager(script, model_of(family, checkpointing=False, **dropouts), 3, f"{LIGHT},attention,unpad")
    assert unpad.skips() == 5 and "a gradient reaches" in unpad.reasons()


@CHECKPOINTING
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_padded_batches_are_replayed_as_one_row(family, checkpointing):
    batches = [("11111111", "111" + "1" * more + "0" * (5 - more)) for more in (0, 1, 3, 2)]

    def script(model):
        return [unpad.step(model, unpad.padded(rows, seed), unpad.trainers_loss) for seed, rows in enumerate(batches)]

    dropouts = {"attention_probs_dropout_prob": 0.2, "hidden_dropout_prob": 0.2} if family == "bert" else {}
    model = model_of(family, checkpointing=checkpointing, **dropouts)
    assert_like_eager(script, model, len(batches) - 2, f"{LIGHT},attention,unpad")
    assert unpad.skips() == len(batches)


@pytest.mark.parametrize(
    ("family", "kernels"), [("llama", LIGHT), ("llama", f"{LIGHT},attention"), ("afmoe", f"{LIGHT},attention,moe")]
)
def test_packed_documents(family, kernels):
    """AFMoE passes its mask to attention by keyword."""

    def script(model):
        found = []
        for seed, lengths in enumerate([(3, 4), (5, 4), (2, 2, 6), (9, 3), (1, 4, 2, 3)]):
            positions = torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE)
            packing = {"position_ids": positions, "attention_mask": None}
            found.append(step(model, dense(sum(lengths), seed, rows=1) | packing))
        return found

    # Without `attention` the mask is dense, and fits only its own length. One of these recurs.
    assert_like_eager(script, model_of(family), 3 if "attention" in kernels else 1, kernels)


@pytest.mark.parametrize(
    ("family", "checkpointing"),
    [
        ("qwen3", None),
        ("gemma3_text", False),
        ("gpt2", None),
        ("mixtral", None),
        *(
            pytest.param(name, kind, marks=pytest.mark.slow)
            for name in ("qwen3_moe", "gpt_oss")
            for kind in (None, False)
        ),
    ],
)
def test_other_families(family, checkpointing):
    def script(model):
        """The last forward pass takes the place of what the one before it has left in the graph's own memory."""
        sum(model(**dense(length, seed, rows=1)).loss for seed, length in enumerate(LENGTHS[:4])).backward()
        return gradients(model)

    assert_like_eager(script, model_of(family, checkpointing=checkpointing), 2, EVERYTHING)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_passes_without_gradients(mode):
    def script(model):
        with mode():
            return [model(dense(length, seed)["input_ids"]).logits + 0 for seed, length in enumerate(LENGTHS)]

    assert_like_eager(script, model_of(layers=2).eval(), 6)
    assert "recurred" in reasons()


@CHECKPOINTING
def test_accumulation_and_an_optimizer(checkpointing):
    def script(model):
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), []
        for seed, length in enumerate(LENGTHS * 2):
            model(**dense(length, seed), num_items_in_batch=20 + seed).loss.backward()
            if seed % 2:
                found.append(gradients(model))
                optimizer.step()
                optimizer.zero_grad()
        return found, dict(model.named_parameters())

    assert_like_eager(script, model_of(checkpointing=checkpointing), 8)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_eager_attention_with_no_mask(checkpointing):
    """Backward must make its key ranges again, since other graphs have overwritten forward's."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = ViTModel(ViTConfig(image_size=8, patch_size=2, attn_implementation="eager", **sizes)).to(DEVICE).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    pixels = torch.randn(2, 3, 8, 8, device=DEVICE)

    def script(model):
        for _ in range(4):
            model.zero_grad()
            model(pixels).last_hidden_state.sin().sum().backward()
        return gradients(model)

    assert_like_eager(script, model, replayed=4, kernels="replay,attention")
    assert ran()["attention"]


@CHECKPOINTING
@pytest.mark.parametrize("is_steady", [False, True])
def test_transposed_hidden_states_keep_their_strides(checkpointing, is_steady, monkeypatch):
    """Whisper's encoder gets its hidden states from a convolution."""

    def script(model):
        found = []
        for seed in range(4):
            embedded = model.get_input_embeddings()(dense(seed=seed)["input_ids"]).mT.contiguous().mT
            with model.model.norm.register_forward_pre_hook(lambda norm, args: found.append(args[0].stride())):
                found.append(step(model, dense(seed=seed) | {"input_ids": None, "inputs_embeds": embedded}))
        return found

    monkeypatch.setattr(policy, "CHEAP_TO_PAD", 0 if is_steady else policy.CHEAP_TO_PAD)
    assert_like_eager(script, model_of(layers=2, checkpointing=checkpointing), 4)
