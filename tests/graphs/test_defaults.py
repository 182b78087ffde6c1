"""Replay works with what models have by default: the KV cache, and the hooks that collect their outputs."""

import gc
import weakref

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

import liger_autopatch as la
from tests.batch import harness as unpad
from tests.graphs.harness import (
    EVERYTHING,
    LIGHT,
    assert_like_eager,
    dense,
    gradients,
    model_of,
    reasons,
    replays,
    step,
    warm_up,
)
from tests.habits.harness import with_lora
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls

LENGTHS = (7, 9, 11, 16, 5)


def cache_of(outputs):
    return outputs.get("cache") or outputs.past_key_values


def contents(cache):
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_cache_is_filled_as_in_eager(family, mode):
    def script(model):
        found = []
        for seed, length in enumerate(LENGTHS):
            with mode():
                outputs = model(**dense(length, seed))
            if outputs.loss.requires_grad:
                outputs.loss.backward()
            found.append(outputs)
        return [(x.loss, contents(cache_of(x))) for x in found], gradients(model)

    assert_like_eager(script, model_of(family, layers=2, use_cache=True), 6, f"{LIGHT},attention")


def test_all_layers_share_one_plan_and_keep_their_own_place_in_the_cache():
    def script(model):
        warm_up(model)
        first, second = (layer.self_attn for layer in model.model.layers)
        first.layer_idx, second.layer_idx = 1, 0
        return contents(cache_of(model(**dense())))

    assert_like_eager(script, model_of(layers=2, use_cache=True), 4)


def test_a_gradient_comes_back_through_the_cache():
    def script(model):
        warm_up(model)
        model.zero_grad()
        prefix = model(**dense(9))
        (prefix.loss + model(dense(4, 1)["input_ids"], past_key_values=cache_of(prefix)).logits.mean()).backward()
        return gradients(model)

    assert_like_eager(script, model_of(layers=2, use_cache=True), 4)
    assert "holds earlier tokens" in reasons()


def _retained(keys, loss):
    keys.retain_grad()
    loss.backward()
    return keys.grad


def _scaled_by_a_hook(keys, loss):
    seen = []
    keys.register_hook(lambda grad: seen.append(grad) or grad.sign() / 100)
    (loss + keys.square().mean()).backward()
    return seen


def _second_derivative(keys, loss):
    (grad,) = torch.autograd.grad(loss, keys, create_graph=True)
    keys.retain_grad()
    grad.square().sum().backward()
    return grad.detach(), keys.grad


@pytest.mark.parametrize("read", [_retained, _scaled_by_a_hook, _second_derivative])
@pytest.mark.parametrize(("first_read", "family"), [(0, "llama"), (4, "llama"), (4, "qwen3")])
def test_a_script_that_reads_the_cache_gets_its_gradients(first_read, family, read, capsys):
    def script(model):
        found = []
        for seed in range(6):
            model.zero_grad()
            outputs = model(**dense(seed=seed))
            if seed >= first_read:
                found += read(cache_of(outputs).layers[0].keys, outputs.loss), gradients(model)
            else:
                outputs.loss.backward()
        return found

    model = model_of(family, use_cache=True, attn_implementation="eager")
    assert_like_eager(script, model, 3 if first_read else 0)
    assert "reads the KV cache" in reasons() and "warning" not in capsys.readouterr().err


def test_an_update_before_the_backward_of_a_step_whose_cache_was_read_is_an_error():
    activate_afresh(LIGHT)
    model = model_of(use_cache=True)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        warm_up(model)
        outputs = model(**dense(9))
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="Change them after backward"):
        _retained(cache_of(outputs).layers[0].keys, outputs.loss)


def test_keys_that_depend_on_nothing_trained_need_no_gradient():
    activate_afresh("rms_norm,rope,qk_norm_rope")
    layer = cache_of(with_lora(model_of("qwen3", use_cache=True), ["q_proj", "v_proj"])(**dense())).layers[0]
    assert not layer.keys.requires_grad and layer.values.requires_grad and kernel_calls(la.report())["qk_norm_rope"]


def test_a_gradient_of_the_cache_under_autocast_and_dropout():
    def script(model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            warm_up(model)
            outputs = model(**dense(9))
        return _retained(cache_of(outputs).layers[1].values, outputs.loss), gradients(model)

    model = with_lora(model_of(layers=2, use_cache=True), lora_dropout=0.2)
    assert_like_eager(script, model, 4, tolerance=2**-5)


class ScaledByIndex(LlamaMLP):
    def forward(self, x):
        return super().forward(x) / (self.layer_idx + 1) * torch.arange(4.0, device=x.device)[self.other.layer_idx]


@pytest.mark.parametrize("owner", ["", "other"])
def test_an_index_that_is_computed_with_is_guarded(owner):
    def script(model):
        warm_up(model)
        model.model.layers[0].mlp.get_submodule(owner).layer_idx = 2
        return step(model, dense())

    model = model_of(use_cache=True)
    mlp = model.model.layers[0].mlp
    mlp.__class__, mlp.layer_idx, mlp.other = ScaledByIndex, 0, torch.nn.Identity()
    mlp.other.layer_idx = 1
    assert_like_eager(script, model, 1)


def test_generation_replays_only_its_prompts():
    def script(model):
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
        batches = [dense(length, seed) for seed, length in enumerate(LENGTHS)]
        return [model.generate(x["input_ids"], attention_mask=x["attention_mask"], **options) for x in batches]

    assert_like_eager(script, model_of(layers=2, use_cache=True).eval(), 6, EVERYTHING)


def test_a_static_cache_stays_eager():
    def script(model):
        with torch.no_grad():
            caches = [transformers.StaticCache(model.config, max_cache_len=8) for _ in range(4)]
            return [model(dense()["input_ids"], past_key_values=cache).logits + 0 for cache in caches]

    assert_like_eager(script, model_of(use_cache=True), 0)
    assert "StaticCache" in reasons()


class WithoutAttention(LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        return hidden_states * 2, None


def test_what_later_layers_fill_is_freed_without_a_backward_pass():
    activate_afresh(LIGHT)
    model = model_of(layers=2, use_cache=True)
    model.model.layers[0].self_attn.__class__ = WithoutAttention
    gc.disable()
    try:
        for _ in range(3):
            outputs = model(**dense(), shared=(shared := {}))
            shared["loss"] = outputs.loss
            references = weakref.ref(cache_of(outputs)), weakref.ref(outputs.loss)
        del outputs, shared
        assert replays() == 2 and [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_padding_is_skipped_beside_a_cache():
    def script(model):
        return [
            unpad.step(model, unpad.padded(("11111111", "11100000"), seed), unpad.trainers_loss) for seed in range(6)
        ]

    assert_like_eager(script, model_of(use_cache=True), 4, f"{LIGHT},attention,unpad")
    assert unpad.skips() == 6


@pytest.mark.skipif(transformers.__version__ < "5.2", reason="its hooks last only for one call")
@pytest.mark.parametrize("checkpointing", [None, False])
def test_hidden_states_are_collected_from_replayed_layers(checkpointing):
    def script(model):
        found = []
        for seed, length in enumerate(LENGTHS):
            outputs = model(**dense(length, seed), output_hidden_states=True)
            (outputs.loss + sum(x.square().mean() for x in outputs.hidden_states)).backward()
            found.append(outputs.hidden_states)
        found.append(model(**dense(), output_attentions=True).attentions)
        return found, gradients(model)

    model = model_of(layers=2, checkpointing=checkpointing, attn_implementation="eager")
    assert_like_eager(script, model, 6, f"{LIGHT},attention")
    assert "has a hook" in reasons() and la.report().layers[0].planned_calls
