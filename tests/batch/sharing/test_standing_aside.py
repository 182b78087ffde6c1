"""Where rows with the same ids could differ, or the script could tell them apart, each row is computed by itself."""

import pytest
import torch
from torch import nn
from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForMaskedLM

from liger_autopatch.batch.sharing import proof
from tests.batch import harness as unpad
from tests.batch.harness import BACKWARD, KEPT, MODES, NEVER, noise_like, step, trainers_loss, with_logits
from tests.batch.sharing.harness import (
    KERNELS,
    PAIRS,
    UNPADDED,
    assert_shared,
    batch_of,
    check,
    entries,
    small,
    with_positions,
    without_gradients,
    without_mask,
)
from tests.batch.test_layers import changed
from tests.support import media
from tests.support.activation import activate_afresh
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("quick_attention")
EACH_WAY = pytest.mark.parametrize(
    ("rows", "script", "mode"),
    [(PAIRS, trainers_loss, NEVER), (PAIRS, with_logits, BACKWARD), (UNPADDED, with_logits, KEPT)],
)


def by_row(x):
    return x * torch.arange(1, len(x) + 1).to(x)[:, None, None]


@EACH_WAY
def test_dropout(rows, script, mode):
    activate_afresh(KERNELS)
    with unpad.expecting(mode):
        step(small(attention_dropout=0.1), batch_of(rows), script)
    assert_shared(0, "dropout")


def test_dropout_that_is_switched_off():
    check(small(attention_dropout=0.1).eval(), PAIRS, 7, trainers_loss, NEVER)


def test_dropout_on_the_embeddings():
    activate_afresh(KERNELS)
    step(small("gpt2", embd_pdrop=0.5), batch_of(UNPADDED), with_logits)
    assert_shared(0, "embeddings or positions differ")


@EACH_WAY
def test_bidirectional_attention(rows, script, mode):
    check(unpad.small("bert", AutoModelForMaskedLM), rows, 0, script, mode, "not causal")


def test_attention_that_is_bidirectional_only_without_a_mask():
    model = small()
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    check(model, UNPADDED, 0, with_logits, KEPT, "not causal")


def test_a_mask_in_which_a_prefix_sees_later_tokens():
    def with_blocks(batch):
        return batch | {"token_type_ids": torch.tensor([[0, 0, 0, 1, 1, 0, 0]] * 3).to(batch["labels"])}

    model = tiny_model("gemma3", use_cache=False).eval()
    check(model, UNPADDED, 0, without_gradients, KEPT, "its mask shows a prefix", change=with_blocks)


def test_noise_on_the_embeddings_as_in_neftune():
    model = small()
    model.model.embed_tokens.register_forward_hook(lambda _, args, result: result + 1e-3 * torch.rand_like(result))
    for script, mode, reason in (
        (trainers_loss, NEVER, "a hook"),
        (without_gradients, KEPT, "embeddings or positions"),
    ):
        activate_afresh(KERNELS)
        with unpad.expecting(mode):
            step(model, batch_of(PAIRS), script)
        assert_shared(0, reason)


@EACH_WAY
def test_the_hook_that_checkpointing_puts_on_the_embedding_does_no_harm(rows, script, mode):
    model = small()
    model.model.embed_tokens.requires_grad_(False)
    model.enable_input_require_grads()
    check(model, rows, 7 if rows is PAIRS else 6, script, mode)


@EACH_WAY
def test_a_hook_that_reads_each_rows_gradient_at_the_embedding(rows, script, mode):
    def saliency(model, batch):
        seen = []
        with model.model.embed_tokens.register_forward_hook(lambda _, args, result: seen.append(result)):
            loss = script(model, batch)["loss"]
        return {"loss": loss, "saliency": torch.autograd.grad(loss, seen, retain_graph=True)[0]}

    check(small(), rows, 0, saliency, mode, "a hook or a compiler on its Embedding")


def test_an_embedding_that_adds_a_trainable_zero_to_each_row():
    class Perturbed(nn.Module):
        def __init__(self, embedding):
            super().__init__()
            self.embedding, self.delta = embedding, nn.Parameter(embedding.weight.new_zeros(3, 7, 64))

        def forward(self, ids):
            return self.embedding(ids) + self.delta

    model = small()
    model.model.embed_tokens = Perturbed(model.model.embed_tokens)
    check(model, UNPADDED, 0, with_logits, KEPT, "custom code")


def test_inputs_embeds():
    def script(model, batch):
        embedded = model.model.embed_tokens(batch.pop("input_ids")).detach().requires_grad_()
        loss = model(inputs_embeds=embedded, **batch).loss
        return {"loss": loss, "gradient": torch.autograd.grad(loss, embedded, retain_graph=True)[0]}

    check(small(), UNPADDED, 0, script, KEPT, "inputs_embeds")


def test_token_types_tell_rows_apart_even_where_their_embeddings_are_equal():
    def with_types(batch):
        return batch | {"token_type_ids": torch.tensor([[1] * 7, [1, 1, 1, 2, 2, 2, 2], [2] * 7]).to(batch["labels"])}

    model = small("gpt2")
    model.transformer.wte.weight.data[1:3] = 0
    check(model, UNPADDED, 3, with_logits, KEPT, change=with_types)


def test_positions_that_the_model_takes_from_the_columns():
    model, rows = small(), ("...abcdx", "abcdyzuv")
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: (args[:1], {"position_ids": torch.arange(8, device=model.device)[None]}),
        with_kwargs=True,
    )
    check(model, rows, 0, without_gradients, KEPT, "embeddings or positions differ", change=with_positions)


def test_a_shifted_prefix_with_learned_positions():
    rows = ("...abcdx", "abcdyzuv")
    check(small("gpt2"), rows, 0, trainers_loss, NEVER, "different columns", change=with_positions)
    check(small("gpt2"), rows, 4, without_gradients, KEPT, change=with_positions)


@pytest.mark.parametrize(
    ("model_type", "make_batch", "is_same_image", "script", "is_shared", "reason"),
    [
        ("llava", media.placeholder_batch, True, without_gradients, True, ""),
        ("llava", media.placeholder_batch, False, without_gradients, False, "embeddings or positions differ"),
        ("llava", media.placeholder_batch, True, with_logits, False, "pixel_values"),
        ("qwen3_vl", media.patch_grid_batch, True, without_gradients, True, "changed between two layers"),
        ("qwen3_vl", media.patch_grid_batch, True, torch.inference_mode()(with_logits), True, "changed between"),
    ],
    ids=["one image", "two images", "training", "features added to later layers", "in place, in inference mode"],
)
def test_images(model_type, make_batch, is_same_image, script, is_shared, reason):
    def add_in_place(hidden, places, features):
        hidden[places] += features
        return hidden

    options = {"vision_config": {"deepstack_visual_indexes": [0]}} if model_type == "qwen3_vl" else {}
    model = tiny_model(model_type, AutoModelForImageTextToText, **options).eval()
    if options and script is not without_gradients:
        model.model.language_model._deepstack_process = add_in_place

    def sharing(seed):
        batch = make_batch(model, seed=seed) | {"use_cache": False}
        batch["input_ids"][1, :-3] = batch["input_ids"][0, :-3]
        batch["input_ids"][:, -3] = torch.tensor([5, 6])
        if is_same_image:
            first, second = batch["pixel_values"].chunk(2)
            second.copy_(first)
        return batch

    activate_afresh(KERNELS)
    unpad.assert_stocks(model, sharing, script, KEPT)
    assert_shared((sharing(0)["input_ids"].shape[1] - 3) * is_shared, reason)


def test_training_on_images_is_declined_before_the_model_is_walked(monkeypatch):
    model, walks = tiny_model("llava", AutoModelForImageTextToText), []
    batch = media.placeholder_batch(model, seed=0) | {"use_cache": False}
    batch["input_ids"][1, :-3] = batch["input_ids"][0, :-3]
    monkeypatch.setattr(proof.observers, "require_unobserved", lambda *args: walks.append(args))
    activate_afresh(KERNELS)
    model(**batch)
    assert_shared(0, "pixel_values")
    assert not walks


@pytest.mark.parametrize(("rows", "mode"), [(PAIRS, BACKWARD), (UNPADDED, KEPT)])
def test_the_gradient_of_returned_hidden_states(rows, mode):
    def script(model, batch):
        outputs = model(**batch, output_hidden_states=True)
        (grad,) = torch.autograd.grad(outputs.loss, outputs.hidden_states[1], retain_graph=True)
        return {"loss": outputs.loss, "gradient": grad}

    check(small(), rows, 0, script, mode, "its hidden states")


def test_hidden_states_without_gradients_are_shared():
    @torch.no_grad()
    def script(model, batch):
        outputs = model(**batch, output_hidden_states=True)
        return {"loss": outputs.loss, "hidden states": torch.stack(outputs.hidden_states)}

    check(small(), PAIRS, 7, script, KEPT)


def test_the_gradient_of_a_returned_cache():
    def script(model, batch):
        outputs = model(**batch)
        keys = (outputs.get("cache") or outputs["past_key_values"]).layers[0].keys
        return {"loss": outputs.loss, "gradient": torch.autograd.grad(outputs.loss, keys, retain_graph=True)[0]}

    check(small(use_cache=True), UNPADDED, 0, script, KEPT, "use_cache=False")
    check(small(use_cache=True), UNPADDED, 6, trainers_loss, KEPT)
    check(small(use_cache=True), PAIRS, 7, trainers_loss, NEVER)


def test_attention_weights():
    @torch.no_grad()
    def script(model, batch):
        outputs = model(**batch, output_attentions=True)
        return {"loss": outputs.loss, "weights": torch.stack(outputs.attentions)}

    model = small()
    model.set_attn_implementation("eager")
    check(model, UNPADDED, 0, script, KEPT, "has a hook")


@pytest.mark.parametrize("script", [with_logits, without_gradients])
def test_a_hook_that_steers_each_row_between_two_layers(script):
    def steer(layer, args, result):
        result.data.copy_(by_row(result.data))

    model = small()
    model.model.layers[0].register_forward_hook(steer)
    check(model, UNPADDED, 0, script, KEPT, "a hook or a compiler on its LlamaDecoderLayer")


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("rows", "mode"), [(PAIRS, BACKWARD), (UNPADDED, KEPT)])
def test_sharing_ends_at_a_layer_that_treats_the_rows_differently(rows, mode, reentrant):
    model = changed(lambda _, y: by_row(y), small(num_hidden_layers=3), 1)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, rows, 7 if rows is PAIRS else 6, with_logits, mode, "LlamaDecoderLayer")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_later_layers_still_skip_their_padding_when_sharing_ends(reentrant):
    model = changed(lambda _, y: 2 * y if y.shape[1] == 19 else y, small(num_hidden_layers=3), 1)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, PAIRS, 7, trainers_loss, NEVER, "another path")


def test_a_layer_that_acts_on_whether_it_has_a_mask():
    class Doubling(nn.Module):
        def __init__(self, attention):
            super().__init__()
            self.attention = attention

        def forward(self, attention_mask, **kwargs):
            result, weights = self.attention(attention_mask=attention_mask, **kwargs)
            return result * (1 if attention_mask is None else 2), weights

    model = small()
    model.model.layers[0].self_attn = Doubling(model.model.layers[0].self_attn)
    check(model, UNPADDED, 0, with_logits, KEPT, "when it is given a mask", change=without_mask)


def test_scans():
    activate_afresh(KERNELS)
    step(tiny_model("lfm2", use_cache=False, layer_types=["conv", "full_attention"]), batch_of(UNPADDED), with_logits)
    assert_shared(0, "scans")


def test_a_mask_with_holes():
    check(small(), ("abcd.ef", "abcd.xy"), 0, with_logits, KEPT, "holes")


def test_a_base_model_that_is_called_directly():
    def script(model, batch):
        hidden = model(**unpad.inputs(batch)).last_hidden_state
        return {"loss": (hidden * noise_like(hidden)).sum(), "hidden states": hidden}

    check(unpad.small("llama", AutoModel, use_cache=False), UNPADDED, 6, script, KEPT)


@EACH_WAY
def test_verification_passes(monkeypatch, rows, script, mode):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    check(small(), rows, 7 if rows is PAIRS else 6, script, mode)
    for entry in entries() + (unpad.unpad_entries() if mode != KEPT else []):
        assert not entry.kernel_calls or (entry.verified_calls == 1 and entry.max_error < 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_verification_finds_what_the_proof_has_missed(monkeypatch, capsys, mode):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    monkeypatch.setattr(proof, "_sees_only_its_prefix", lambda *_: None)
    check(unpad.small("bert", AutoModelForMaskedLM), PAIRS, 0, MODES[mode], mode, "verification failed")
    assert "goes on with stock code" in capsys.readouterr().err
