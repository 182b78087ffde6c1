"""In a `generate` loop of library code, graphs also replace the model's own code around its layers."""

import gc
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
from transformers import AutoModelForImageTextToText

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.graphs import cuda, policy
from liger_autopatch.graphs.decoding import cache as caching
from liger_autopatch.graphs.decoding import model_graphs, model_pattern
from liger_autopatch.graphs.decoding.model_graphs import ModelGraphs
from tests.graphs.decoding.harness import assert_like_stock, cache_of, contents, model_of, require, with_lora
from tests.graphs.harness import assert_close
from tests.support import media
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.decoding import decoded, generate, prompts, reasons, whole_calls
from tests.support.models import tiny_model

TOKENS, REPLAYED = 8, 3  # The first pass and four calls come before the first replay.


def sampling(batch=None, count=TOKENS, **options):
    def script(model):
        settings = {"do_sample": True, "return_dict_in_generate": True, "output_logits": True} | options
        outputs = generate(model, batch or prompts(), count, **settings)
        return outputs.sequences, outputs.logits, outputs.get("hidden_states"), contents(cache_of(outputs))

    return script


def assert_replayed(script, model, calls=REPLAYED, reason=None, **options):
    __tracebackhide__ = True
    assert_like_stock(script, model, **options)
    assert whole_calls() == calls, reasons(of_models=True)
    assert reason is None or reason in reasons(of_models=True)


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("lengths", [(6, 4), (5, 5)])
def test_padded_and_unpadded_rows(backend, lengths):
    assert_replayed(sampling(prompts(lengths)), model_of(attn_implementation=backend), served=2 * (TOKENS - 2))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"attn_implementation": "eager", "sliding_window": 4, "final_logit_softcapping": 2.0}),
        ("gemma3_text", {"sliding_window": 4}),
        ("mistral", {"sliding_window": 9}),
        ("mixtral", {}),
        ("gpt2", {}),
        ("llama", {"num_hidden_layers": 1}),
    ],
)
def test_windows_caps_and_experts(family, options):
    require(family)
    assert_replayed(sampling(), tiny_model(family, **options).eval())


def test_adapters_under_autocast_with_every_kernel():
    def script(model):
        with torch.autocast(DEVICE.type, torch.float16):
            return generate(model, prompts(), TOKENS)

    assert_replayed(script, with_lora(model_of()).train(), kernels="all")


def test_beams():
    assert_replayed(sampling(num_beams=2, do_sample=False, eos_token_id=1, min_new_tokens=TOKENS), model_of())


def test_inference_mode():
    assert_replayed(torch.inference_mode()(sampling()), model_of())


def test_hidden_states():
    assert_replayed(sampling(output_hidden_states=True), model_of())


def test_a_cache_that_outgrows_its_buffers(monkeypatch):
    monkeypatch.setattr(caching, "LEAST_ROOM", 4)
    assert_replayed(sampling(count=12), model_of(), calls=7)


def test_a_model_with_images():
    model = tiny_model("llava", AutoModelForImageTextToText).eval()
    batch = {name: value for name, value in media.placeholder_batch(model).items() if name != "labels"}
    assert_replayed(sampling(batch | {"attention_mask": torch.ones_like(batch["input_ids"])}), model)


def test_each_generate_reads_the_model_as_it_is_then():
    def script(model):
        first = sampling()(model)
        model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
        model.model.rotary_emb.attention_scaling = 0.5
        return first, sampling()(model)

    assert_replayed(script, model_of(), calls=2 * REPLAYED + 1)


def test_a_window_that_begins_to_matter_is_not_missed():
    """Without padding, stock builds no mask until the text outgrows the window, which this cache does not crop."""
    from transformers import DynamicCache

    def script(model):
        return sampling(prompts((3, 3)), 12, past_key_values=DynamicCache())(model)

    assert_like_stock(script, tiny_model("mistral", sliding_window=10).eval())
    assert 0 < whole_calls() < 7


def test_the_scripts_own_code_in_the_loop_keeps_the_models_python():
    assert_replayed(sampling(logits_processor=[lambda _, scores: scores]), model_of(), calls=0)


def test_a_hook_that_only_the_first_pass_has_does_not_count():
    def script(model):
        hook = model.lm_head.register_forward_hook(lambda *_: hook.remove())
        return sampling()(model)

    assert_replayed(script, model_of())


@pytest.mark.parametrize("is_on_the_class", [True, False])
def test_the_scripts_code_under_a_librarys_decorator_keeps_running(monkeypatch, is_on_the_class):
    model, seen = model_of(), []
    stock = type(model.model.rotary_emb).forward

    def recording(module, x, position_ids):
        seen.append(position_ids.clone())
        return stock(module, x, position_ids)

    def script(model):
        rope = model.model.rotary_emb
        if not is_on_the_class:
            rope.forward = torch.autocast(DEVICE.type, enabled=False)(types.MethodType(recording, rope))
        seen.clear()
        return sampling()(model), list(seen)

    if is_on_the_class:
        monkeypatch.setattr(type(model.model.rotary_emb), "forward", torch.no_grad()(recording))
    assert_replayed(script, model, calls=0)


def test_a_global_hook_sees_every_token():
    def script(model):
        seen = []
        hook = torch.nn.modules.module.register_module_forward_hook
        with hook(lambda module, _, y: seen.append(y + 0) if module is model.lm_head else None):
            return sampling()(model), seen

    assert_replayed(script, model_of(), calls=0, served=0)


def test_hidden_states_where_only_the_body_has_kernels():
    model, script = model_of(), sampling(output_hidden_states=True, do_sample=False)
    la.deactivate()
    stock = script(model)
    la.apply(model.model, "decode")
    assert_close(script(model), stock, 2e-5)


def test_dropout_on_adapters_draws_stocks_numbers():
    model = with_lora(model_of(), lora_dropout=0.3).train()
    assert_replayed(sampling(), model, calls=0, reason="draws random numbers")


def test_a_helper_that_the_script_replaces_runs_once_for_each_token(monkeypatch):
    def script(model):
        modeling, calls = sys.modules[type(model).__module__], []
        create = modeling.create_causal_mask
        with monkeypatch.context() as patches:
            patches.setattr(modeling, "create_causal_mask", lambda **named: calls.append(0) or create(**named))
            return sampling()(model), torch.tensor(len(calls))

    assert_replayed(script, model_of(), calls=0, reason="must run at every token")


def as_library_code(function):
    """A copy that passes for transformers' own, as the code of some other model would."""
    return types.FunctionType(function.__code__, {**globals(), "__name__": "transformers.models.other"})


def by_mask_length(module, args, kwargs):
    kwargs["position_ids"] = kwargs["position_ids"] * 0 + kwargs["attention_mask"].shape[1] ** 2


def by_cache_length(module, args, kwargs):
    cache = kwargs["cache"] if "cache" in kwargs else kwargs["past_key_values"]
    try:
        kwargs["position_ids"] = kwargs["position_ids"] * cache.get_seq_length()
    except Exception:
        return


def by_a_counter(module, args, kwargs):
    module.calls = getattr(module, "calls", 0) + 1
    kwargs["position_ids"] = kwargs["position_ids"] * module.calls


def by_a_value(module, args, kwargs):
    kwargs["position_ids"] = kwargs["position_ids"] * int(kwargs["position_ids"].max())


def by_chance(module, args, kwargs):
    kwargs["position_ids"] = kwargs["position_ids"] + torch.randint_like(kwargs["position_ids"], 9)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (by_mask_length, "reads its mask"),
        (by_cache_length, "reads its cache"),
        (by_a_counter, "changes its modules"),
        (by_a_value, "waits for the GPU" if DEVICE.type == "cuda" else "could not be captured"),
        (by_chance, "draws random numbers"),
    ],
)
def test_code_that_differs_between_tokens_keeps_running(change, reason):
    model = model_of()
    model.model.register_forward_pre_hook(as_library_code(change), with_kwargs=True)
    assert_replayed(sampling(), model, calls=0, reason=reason, served=2 * (TOKENS - 2))


def by_layer_drop(module, args, kwargs):
    torch.rand([])


def test_a_draw_on_the_cpu_is_not_lost(monkeypatch):
    if DEVICE.type == "cpu":  # As on a GPU, the device gets a generator that is not the CPU's.
        monkeypatch.setattr(cuda.open_device(DEVICE), "generator", torch.Generator())
    model = model_of()
    model.model.register_forward_pre_hook(as_library_code(by_layer_drop), with_kwargs=True)
    assert_replayed(lambda own: (sampling()(own), torch.rand(4)), model, calls=0, reason="draws random numbers")


@pytest.mark.parametrize(
    ("owner", "name"), [(ModelGraphs, "_capture"), (ModelGraphs, "replay"), (model_pattern, "compare")]
)
def test_running_out_of_memory_leaves_the_layers_their_graphs(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=torch.OutOfMemoryError))
    assert_replayed(sampling(), model_of(), calls=0, reason="out of memory", served=2 * (TOKENS - 2))


def test_large_logits_stay_out_of_the_graphs_memory(monkeypatch):
    monkeypatch.setattr(model_graphs, "policy", mock.Mock(policy, memory_budget=lambda *_: 64))
    assert_replayed(sampling(), model_of(), calls=0, reason="too much of the graphs' memory")


def test_graphs_that_differ_from_the_code_are_not_used(monkeypatch):
    replay = ModelGraphs.replay

    def wrong(*args):
        results, launches = replay(*args)
        results.logits.neg_()
        return results, launches

    monkeypatch.setattr(ModelGraphs, "replay", wrong)
    assert_replayed(sampling(), model_of(), calls=0, reason="did not match")


def test_a_capture_leaves_another_threads_counts_alone(monkeypatch):
    capture, captures = ModelGraphs._capture, []

    def interrupted(graphs, work):
        captures.append(None)
        layers = next(x for x in reporting.entries() if x.kernel == "decode" and "Layer" in x.name)
        layers.kernel_calls += 1
        return capture(graphs, work)

    monkeypatch.setattr(ModelGraphs, "_capture", interrupted)
    assert_replayed(sampling(), model_of())
    assert decoded() == 2 * (TOKENS - 2) + len(captures)


def test_a_short_generation_captures_only_its_layers(monkeypatch):
    monkeypatch.setattr(model_pattern, "LEAST_TOKENS", TOKENS)
    assert_replayed(sampling(), model_of(), calls=0)


@pytest.mark.parametrize("is_refused", [False, True])
def test_the_cache_is_freed_when_generate_returns(is_refused):
    activate_afresh("decode")
    model = model_of()
    if is_refused:
        model.model.register_forward_pre_hook(as_library_code(by_mask_length), with_kwargs=True)
    gc.disable()
    try:
        keys = weakref.ref(cache_of(generate(model, prompts(), TOKENS, return_dict_in_generate=True)).layers[0].keys)
        assert keys() is None and whole_calls() == (0 if is_refused else REPLAYED)
    finally:
        gc.enable()


def test_verification_compares_the_layers_first(monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "4")
    assert_like_stock(sampling(count=12), model_of())
    assert whole_calls() and any(x.kernel == "decode" and x.verified_calls >= 4 for x in la.report().symbols)
