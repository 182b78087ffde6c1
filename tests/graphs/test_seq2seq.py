"""Encoder-decoders are replayed with their KV cache, on batches whose two lengths both change."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForSpeechSeq2Seq

import liger_autopatch as la
from liger_autopatch.core import runtime
from liger_autopatch.graphs import corners
from liger_autopatch.ops.attention import operation as attention
from tests.batch.harness import trainers_loss
from tests.graphs.harness import LIGHT, assert_like_eager, gradients, reasons
from tests.support.activation import activate_afresh
from tests.support.configs import AUDIO_FRAMES, MEL_BINS
from tests.support.models import tiny_model
from tests.support.seq2seq import needs_t5_interface, seq2seq_batch, tiny_seq2seq

pytestmark = needs_t5_interface
SHAPES = [((7, 3), (5, 2)), ((4, 9), (3, 6)), ((2, 10), (4, 4)), ((11, 3), (7, 2)), ((6, 8), (2, 3))]
WITH_ATTENTION = f"{LIGHT},attention"


@pytest.fixture(autouse=True)
def _quick_attention(request, monkeypatch):
    """In Triton's interpreter, only the slow test runs attention's kernels."""
    if runtime.INTERPRETED and not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(attention, "run", attention.reference)


def batches():
    return [seq2seq_batch(*shape, seed=seed) for seed, shape in enumerate(SHAPES)]


def training(model, loss_of=lambda model, batch: {"loss": model(**batch).loss}):
    found = []
    for batch in batches():
        model.zero_grad(set_to_none=True)
        results = loss_of(model, batch)
        results["loss"].backward()
        found.append(results | gradients(model))
    return found


def replays_of(name):
    return sum(x.kernel_calls for x in la.report().symbols if x.kernel == "replay" and x.name == name)


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_new_lengths_need_no_new_plans(model_type):
    model = tiny_seq2seq(model_type)
    activate_afresh("residual_norm")
    for seed in range(35):
        model(**seq2seq_batch((seed + 2, 1), (seed % 5 + 2, 1)))
    assert la.report().layers and not any(layer.unplanned_calls for layer in la.report().layers), la.report()


@pytest.mark.parametrize("backend", [pytest.param("sdpa", marks=pytest.mark.slow), "eager"])
def test_t5_under_trainer_with_dropout_and_skipped_padding(backend, launches):
    """The second layers of the encoder and of the decoder are both replayed, in the last two steps."""
    model = tiny_seq2seq("t5", dropout_rate=0.1, attn_implementation=backend)
    assert_like_eager(lambda model: training(model, trainers_loss), model, None, f"{WITH_ATTENTION},unpad")
    assert replays_of("T5Block") >= 4, reasons()
    assert backend == "eager" or "attention_backward_bias" in launches


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_the_cache_holds_stocks_keys_and_values(model_type):
    def with_cache(model, batch):
        targets = batch.pop("labels").clamp(min=0)  # Given labels, Bart would make no cache.
        outputs = model(**batch, decoder_input_ids=targets)
        cache = next(x for x in outputs.values() if hasattr(x, "is_updated"))
        found = {"loss": outputs.logits.square().mean(), "flags": dict(cache.is_updated)}
        if targets.shape[1] == 3:  # Reading it ends a layer's replays, so only the last step does.
            found["cache"] = [x for entry in cache for x in entry if isinstance(x, torch.Tensor) and x.ndim]
            found["loss"] = found["loss"] + sum(x.square().mean() for x in found["cache"])
        return found

    model = tiny_seq2seq(model_type, 1, 2)
    assert_like_eager(lambda model: training(model, with_cache), model, None, WITH_ATTENTION)
    assert replays_of("T5Block" if model_type == "t5" else "BartDecoderLayer") >= 2, reasons()


def test_the_cache_keeps_a_replays_keys_without_another_copy():
    model, batch = tiny_seq2seq("t5", 1, 2), seq2seq_batch()
    activate_afresh(WITH_ATTENTION)
    for _ in range(4):
        outputs = model(**batch)
    cache = next(x for x in outputs.values() if hasattr(x, "is_updated"))
    keys = cache.cross_attention_cache.layers[1].keys
    assert keys.is_contiguous() and "Replay" in keys.grad_fn.name(), reasons()


def test_a_stacks_layers_share_one_copy_of_the_encoders_states():
    """T5's first layer makes the two biases, and its other three each get them and the states."""
    own = assert_like_eager(training, tiny_seq2seq("t5", 1, 4), None, WITH_ATTENTION)
    before = replays_of("T5Block")
    with mock.patch.object(corners, "load", wraps=corners.load) as load:
        own(**batches()[-1])
    assert (replays_of("T5Block") - before, load.call_count) == (3, 3)


@pytest.mark.slow
def test_a_stacks_layers_save_one_copy_of_the_bias():
    copies, copy_of = [], corners.Loaded.copy_of
    with mock.patch.object(corners.Loaded, "copy_of", lambda *args: copies.append(copy_of(*args)) or copies[-1]):
        model = tiny_seq2seq("t5", 3, 1, dropout_rate=0.1)
        assert_like_eager(lambda model: training(model, trainers_loss), model, None, f"{WITH_ATTENTION},unpad")
    assert copies[-1] is copies[-2]


@pytest.mark.parametrize("hook", ["register_forward_pre_hook", "register_forward_hook"])
def test_a_hook_may_edit_the_encoders_states_between_two_layers(hook):
    def halve(layer, args, kwargs, *_):
        next(x for x in (*args[1:], *kwargs.values()) if torch.is_tensor(x) and x.ndim == 3).data.mul_(0.5)

    def evaluating(model):
        getattr(model.model.decoder.layers[1], hook)(halve, with_kwargs=True)
        with torch.no_grad():
            return [model(**batch).logits for batch in batches()]

    assert_like_eager(evaluating, tiny_seq2seq("bart", 1, 3, dropout=0.1), None, WITH_ATTENTION)
    assert replays_of("BartDecoderLayer") >= 3, reasons()


def test_a_second_derivative_runs_the_layers_again():
    def with_penalty(model, batch):
        loss = model(**batch).loss
        grads = torch.autograd.grad(loss, model.shared.weight, create_graph=True)
        return {"loss": loss + grads[0].square().sum()}

    assert_like_eager(lambda model: training(model, with_penalty), tiny_seq2seq("t5"), None, WITH_ATTENTION)
    assert replays_of("T5Block") >= 4, reasons()


def test_evaluation_fills_the_cache_that_generation_goes_on_with():
    def generating(model):
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
        prompts = [{"decoder_input_ids": batch.pop("labels") * 0, **batch} for batch in batches()]
        return [list(model.generate(**batch, **options).logits) for batch in prompts]

    assert_like_eager(generating, tiny_seq2seq("t5").eval(), None, WITH_ATTENTION)
    assert replays_of("T5Block") >= 4, reasons()


def test_a_decoder_that_reads_audio_is_replayed_with_its_cache():
    def from_audio(model, batch):
        sound = torch.randn(2, MEL_BINS, AUDIO_FRAMES, generator=torch.Generator().manual_seed(0)).to(model.device)
        return {"loss": model(input_features=sound, labels=batch["labels"]).loss}

    assert_like_eager(lambda model: training(model, from_audio), tiny_model("whisper", AutoModelForSpeechSeq2Seq), None)
    assert replays_of("WhisperDecoderLayer") >= 4, reasons()


def test_t5_under_checkpointing():
    model = tiny_seq2seq("t5")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_like_eager(training, model, None, WITH_ATTENTION)
    assert replays_of("T5Block") >= 4, reasons()
