"""Hand-written loops, and what they may do to the cache between two tokens."""

import copy
import gc
import io
import weakref

import pytest
import torch
import transformers

from liger_autopatch.graphs.decoding import cache as caching
from liger_autopatch.graphs.decoding import static_keys
from tests.graphs.decoding.harness import Loop, assert_like_stock, contents, model_of
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.decoding import decoded, graphs, prompts


def select_rows(loop):
    loop.cache.batch_select_indices(torch.tensor([1, 1], device=DEVICE))
    loop.mask = loop.mask[[1, 1]]


def crop(loop):
    loop.cache.crop(-2)
    loop.mask = loop.mask[:, :-2]


def save_and_load(loop):
    torch.save(loop.cache, file := io.BytesIO())
    loop.cache = torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def set_data(loop):
    loop.cache.layers[1].keys.data = loop.cache.layers[1].keys * 2


EDITS = {
    "selected rows": select_rows,
    "cropped": crop,
    "saved and loaded": save_and_load,
    "copied": lambda loop: setattr(loop, "cache", copy.deepcopy(loop.cache)),
    "edited in place": lambda loop: loop.cache.layers[1].values.mul_(2),
    "given other data": set_data,
    "a hole in the mask": lambda loop: loop.mask[:, 6].zero_(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_two_tokens(edit):
    def script(model):
        loop = Loop(model)
        first, old = loop.logits(), [(layer.keys, layer.keys.clone()) for layer in loop.cache.layers]
        EDITS[edit](loop)
        later = loop.logits()
        assert edit == "given other data" or all(torch.equal(*pair) for pair in old)
        return first, later, contents(loop.cache)

    assert_like_stock(script, model_of(), served=2 * 5)


def test_a_cache_that_is_cropped_through_data():
    def script(model):
        loop = Loop(model, prompts((5,)))
        loop.logits()
        for x in [x for layer in loop.cache.layers for x in (layer.keys, layer.values)]:
            x.data = x.data[:, :, :-2]
        loop.mask = loop.mask[:, :-2]
        return loop.logits(), contents(loop.cache)

    assert_like_stock(script, model_of(), served=2 * 5)


def test_a_cache_can_be_edited_after_a_token_outside_inference_mode():
    def script(model):
        loop = Loop(model)
        with torch.inference_mode():
            loop.logits()
        loop.logits(1)
        loop.cache.layers[0].keys.mul_(2)
        return loop.logits(1), contents(loop.cache)

    assert_like_stock(script, model_of(), served=2 * 4)


def test_two_caches_that_share_their_tensors_go_their_own_ways():
    def script(model):
        loop = Loop(model)
        loop.logits()
        other = copy.copy(loop)
        other.cache = copy.copy(loop.cache)
        other.cache.layers = [copy.copy(layer) for layer in loop.cache.layers]
        other.mask = other.mask * torch.tensor([[1], [0]], device=DEVICE)
        return [each.logits(1) for each in (loop, other, loop, other)], contents(loop.cache), contents(other.cache)

    assert_like_stock(script, model_of(), served=2 * 6)


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_the_cache_grows_in_steps_under_one_graph(family, options, monkeypatch):
    monkeypatch.setattr(caching, "LEAST_ROOM", 2)

    def script(model):
        loop, found = Loop(model), []
        for _ in range(8):
            found += loop.logits(1), contents(loop.cache)
            keys = loop.cache.layers[0].keys
            assert keys.untyped_storage().nbytes() <= keys.nbytes * (1 + 4 / keys.shape[2])
        return found

    own = assert_like_stock(script, model_of(family, **options), served=2 * 7)
    assert graphs() == 1 and own is not None


def test_latent_attention_has_a_graph_for_each_length_bucket(monkeypatch):
    monkeypatch.setattr(static_keys, "SMALLEST_STEP", 5)

    def script(model):
        loop = Loop(model)
        return loop.logits(8), contents(loop.cache)

    assert_like_stock(script, model_of("deepseek_v3", layers=1, num_key_value_heads=2))
    assert decoded() >= 6


def test_a_cache_without_a_configuration_keeps_what_a_window_hides():
    def script(model):
        loop = Loop(model)
        loop.cache = transformers.DynamicCache()
        loop.mask = loop.mask[:, :0]
        return loop.logits(6), contents(loop.cache)

    assert_like_stock(script, model_of("mistral", sliding_window=3))


def test_a_custom_mask_with_a_bias():
    def script(model):
        loop = Loop(model)
        biases = [torch.randn(2, 2, 1, 7 + at, generator=torch.Generator().manual_seed(at)) for at in range(3)]
        return [loop.call(attention_mask=bias.to(DEVICE)).logits for bias in biases]

    assert_like_stock(script, model_of(), served=2 * 2)


def test_a_replaced_update_is_called(monkeypatch):
    def script(model):
        loop, update = Loop(model), transformers.DynamicCache.update
        first = loop.logits()
        loop.cache.update = lambda keys, *args, **kwargs: update(loop.cache, 2 * keys, *args, **kwargs)
        return first, loop.logits()

    assert_like_stock(script, model_of(), served=2 * 2, reason="update has been replaced")


def test_results_do_not_alias_a_graphs_memory():
    def script(model):
        loop = Loop(model.model)
        model.model.norm = torch.nn.Identity()
        return [loop.call().last_hidden_state for _ in range(4)]

    assert_like_stock(script, model_of(), served=2 * 3)


def test_with_gradients_stock_code_runs():
    def script(model):
        loop = Loop(model)
        loop.logits()
        with torch.enable_grad():
            outputs = model(prompts()["input_ids"][:, -1:], None, None, loop.cache)
        return torch.autograd.grad(outputs.logits.sum(), model.model.layers[0].self_attn.k_proj.weight)

    assert_like_stock(script, model_of(), served=2 * 2)


def test_neither_the_cache_nor_the_model_is_kept_alive():
    activate_afresh("decode")
    loop = Loop(model_of())
    loop.logits()
    assert graphs() == 1
    storage, layer = weakref.ref(loop.cache.layers[0].keys._base), weakref.ref(loop.model.model.layers[0])
    gc.collect()
    gc.disable()
    try:
        loop.call()
        loop.cache = None
        assert DEVICE.type == "cpu" or storage() is None  # The emulation's graphs hold what their capture saw.
    finally:
        gc.enable()
    del loop
    gc.collect()
    assert storage() is None and layer() is None and not graphs()
