"""`generate`'s ways of decoding, and its options."""

import gc
import threading
from unittest import mock

import pytest
import torch
import transformers

import liger_autopatch as la
from liger_autopatch.core import runtime
from liger_autopatch.graphs.decoding import generation
from liger_autopatch.graphs.decoding.graph import RunGraph
from liger_autopatch.graphs.decoding.member import Member
from liger_autopatch.integrations import masks
from tests.graphs.decoding.harness import (
    assert_like_stock,
    cache_keyword,
    cache_of,
    contents,
    model_of,
    with_lora,
)
from tests.support.activation import activate_afresh
from tests.support.decoding import decoded, forced_logits, generate, graphs, prompts, reasons

IN_FULL = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def everything(model, batch=None, count=5, **options):
    outputs = generate(model, batch or prompts(), count, **IN_FULL | options)
    return outputs.sequences, outputs.logits, contents(cache_of(outputs))


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}, {"num_beams": 2, "pad_token_id": 1}],
    ids=["greedy", "sampled", "beams"],
)
def test_tokens_logits_and_the_returned_cache_are_stocks(options):
    own = assert_like_stock(lambda model: everything(model, **options), model_of(), served=2 * 3)
    assert graphs() == 1 and own is not None


@pytest.mark.parametrize("lengths", [(5,), (5, 5), (1, 7, 3)])
def test_any_rows_with_and_without_padding(lengths):
    assert_like_stock(lambda model: everything(model, prompts(lengths)), model_of(), served=2 * 3)


def test_rows_that_stop_early():
    model = model_of()
    third = generate(model, prompts(), 3)[0, -1].item()
    assert_like_stock(lambda model: everything(model, count=6, eos_token_id=third), model)


def test_a_window_shorter_than_the_text():
    """The mask is None until the text is as long as the window."""
    model = model_of("mistral", sliding_window=6)
    assert_like_stock(lambda model: everything(model, prompts((2,)), 9), model)
    assert decoded() >= 2 * 6


def test_assisted_generation():
    def script(model):
        torch.manual_seed(0)
        return generate(model, prompts((5,)), 8, assistant_model=model_of(layers=1, seed=1), eos_token_id=1)

    assert_like_stock(script, model_of(), served=mock.ANY)  # Which calls have one token depends on the release.
    assert reasons()


def test_a_streamer_gets_every_token():
    class Streamer(list):
        put = list.append

        def end(self):
            pass

    def script(model):
        generate(model, prompts((5,)), streamer=(streamer := Streamer()))
        return list(streamer)

    assert_like_stock(script, model_of(), served=2 * 3)


def test_a_passed_cache_goes_on_from_the_last_call():
    def script(model):
        options = {cache_keyword(model): transformers.DynamicCache(config=model.config)}
        first = generate(model, prompts((5,)), 4, **options)
        longer = torch.cat([first, first[:, :2]], 1)
        return first, everything(model, {"input_ids": longer, "attention_mask": torch.ones_like(longer)}, 4, **options)

    assert_like_stock(script, model_of(), served=2 * (2 + 3))


def test_a_static_cache_runs_stock_code():
    def script(model):
        return generate(model, prompts(), cache_implementation="static")

    assert_like_stock(script, model_of(), served=0, reason="its cache is a StaticCache")


def test_hidden_states_and_attention_weights_are_stocks():
    def asking_for(name):
        return lambda model: generate(model, prompts(), **IN_FULL, **{f"output_{name}": True})[name]

    assert_like_stock(asking_for("hidden_states"), model_of())
    assert_like_stock(asking_for("attentions"), model_of(attn_implementation="eager"), served=0)


def test_inference_mode_and_then_without_it():
    def script(model):
        with torch.inference_mode():
            first = everything(model)
        return first, everything(model)

    assert_like_stock(script, model_of())


CHANGES = {
    "an edit through data": lambda model: [p.data.mul_(1.1) for p in model.parameters()],
    "new memory": lambda model: [setattr(p, "data", p.data * 1.1) for p in model.parameters()],
    "a merged adapter": lambda model: model.merge_adapter(),
    "a disabled adapter": lambda model: model.disable_adapter_layers(),
    "another scale": lambda model: model.model.model.layers[1].mlp.up_proj.set_scale("default", 3.0),
    "another epsilon": lambda model: setattr(model.model.model.layers[1].input_layernorm, "variance_epsilon", 0.5),
    "a hook on a layer": lambda model: model.model.model.layers[1].register_forward_hook(lambda _, __, y: 2 * y),
    "a hook in a layer": lambda model: model.model.model.layers[1].mlp.register_forward_hook(lambda _, __, y: 2 * y),
    "fewer layers": lambda model: model.model.model.layers.pop(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls(change):
    def script(model):
        first = generate(model, prompts(), 4, **IN_FULL).logits
        CHANGES[change](model)
        return first, generate(model, prompts(), 4, **IN_FULL).logits

    assert_like_stock(script, with_lora(model_of()))
    assert decoded() >= 2 * 2 + 2


def test_a_graph_serves_later_calls_with_the_weights_of_that_moment():
    def script(model):
        first = everything(model)
        CHANGES["an edit through data"](model)
        return first, everything(model, prompts((9, 2), seed=1))

    own = assert_like_stock(script, model_of(), served=2 * (3 + 4))
    assert graphs() == 1 and own is not None


@pytest.mark.parametrize("through", ["a logits processor", "a function in transformers' own", "a hook"])
def test_a_change_between_two_tokens(through):
    def script(model):
        calls = []

        def change(*_):
            calls.append(None)
            if len(calls) == 5:
                model.model.layers[1].input_layernorm.variance_epsilon = 0.5

        options = {
            "a logits processor": {"logits_processor": [lambda _, scores: change() or scores]},
            "a function in transformers' own": {"prefix_allowed_tokens_fn": lambda *_: change() or [4, 5, 6]},
        }
        if through == "a hook":
            model.model.norm.register_forward_hook(change)
        return generate(model, prompts((5,)), 7, **IN_FULL, **options.get(through, {})).logits

    assert_like_stock(script, model_of())


def test_guards_are_checked_once_a_call_where_none_of_the_scripts_code_runs(monkeypatch):
    model, holds, checks = with_lora(model_of()), Member.holds, []
    model.enable_input_require_grads()
    monkeypatch.setattr(Member, "holds", lambda *args: checks.append(None) or holds(*args))
    activate_afresh("decode")
    for _ in range(2):
        generate(model, prompts(), 6, do_sample=True)
    assert (len(checks), decoded()) == (2 * 2, 2 * (4 + 5))


def test_weights_that_no_guard_watches_are_held_until_the_call_ends(monkeypatch):
    """Another thread may replace them between two tokens, while a graph goes on reading their old memory."""
    model, replay, held = model_of(), RunGraph.replay, []
    addresses = {weight.untyped_storage().data_ptr() for weight in model.model.layers.parameters()}

    def noting(*args):
        (loop,) = generation._loops.values()
        held.append({x.data_ptr() for memory in loop.checked.values() for x in memory})
        return replay(*args)

    monkeypatch.setattr(RunGraph, "replay", noting)
    activate_afresh("decode")
    gc.collect()
    generate(model, prompts())
    assert held == [addresses] * 3 and not generation._loops


def test_two_threads_generate_with_one_model():
    model, batches = model_of(), [prompts(seed=0), prompts((3, 8), seed=1)]
    expected, found = [generate(model, batch, 6, **IN_FULL).logits for batch in batches], {}
    activate_afresh("decode")
    generate(model, prompts())
    before = decoded()

    def work(at):
        found[at] = generate(model, batches[at], 6, **IN_FULL).logits

    threads = [threading.Thread(target=work, args=(at,)) for at in range(2)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    torch.testing.assert_close([found[0], found[1]], expected, rtol=1e-4, atol=1e-5)
    assert decoded() - before == 2 * 2 * 5


def test_excluding_it_or_disabling_the_kernels_runs_stock_code():
    model = model_of()
    activate_afresh("decode,rope")
    with la.disabled():
        forced_logits(model, prompts())
    activate_afresh("all,-decode")
    forced_logits(model, prompts(), 3)
    assert not decoded()


@pytest.mark.parametrize("lengths", [(6, 4), (2, 2)])
@pytest.mark.parametrize("window", [None, 4])
def test_a_decoding_steps_mask_is_stocks(lengths, window, monkeypatch):
    """Where it is only the padding, it is copied from that, and stock does not evaluate its function."""
    as_mask, shortcuts = masks.padding_as_mask, []
    monkeypatch.setattr(masks, "padding_as_mask", lambda named: shortcuts.append(as_mask(named)) or shortcuts[-1])

    def script(model):
        seen, runtime.THRESHOLDS = [], True
        model.model.layers[0].register_forward_pre_hook(
            lambda _, __, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
        )
        generate(model, prompts(lengths))
        return seen[1:]

    assert_like_stock(script, model_of("mistral", sliding_window=window), kernels="decode,attention")
    if lengths == (6, 4) and hasattr(transformers.Cache, "get_query_offset"):
        assert all(mask is not None for mask in shortcuts) and shortcuts
