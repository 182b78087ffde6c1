"""`generate`'s first pass computes a shared prompt once, and leaves stock's KV cache for every row."""

import pytest
import torch
from transformers import DynamicCache

import liger_autopatch as la
from tests.batch.harness import KEPT, inputs
from tests.batch.sharing.harness import KERNELS, assert_shared, batch_of, check, small, with_positions
from tests.support.activation import activate_afresh

pytestmark = pytest.mark.usefixtures("quick_attention")
# The numbers count the copies. Equal rows share their padding too.
PROMPTS = {
    "one prompt": (("abcdef",) * 4, 18),
    "two prompts": (("..abcd", "efghij", "..abcd", "efghij"), 12),
    "a system prompt": (("..abcx", "abcyzu", ".abcyv"), 7),
}


def cache_of(outputs):
    return outputs.get("cache") or outputs["past_key_values"]


def contents(cache):
    return {f"{name} {at}": getattr(x, name) for at, x in enumerate(cache.layers) for name in ("keys", "values")}


@torch.no_grad()
def first_pass(model, batch):
    cache = DynamicCache(config=model.config)  # Some releases leave it unfilled and unreturned under checkpointing.
    outputs = model(**inputs(batch), past_key_values=cache, use_cache=True)
    return {"loss": outputs.logits + 0} | (contents(cache) if cache.get_seq_length() else {})


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("name", PROMPTS)
def test_the_cache_holds_stocks_values_at_padded_positions_too(name, window, backend):
    model = small("mistral", sliding_window=window).eval()
    model.set_attn_implementation(backend)
    check(model, *PROMPTS[name], first_pass, KEPT, change=with_positions)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROMPTS)
def test_with_cudnn_whose_padding_attends_to_its_whole_row(name):
    rows, copies = PROMPTS[name]
    torch.backends.cuda.enable_cudnn_sdp(True)
    try:
        model = small(dtype=torch.bfloat16, hidden_size=128, head_dim=64).eval()
        batch = with_positions(batch_of(["".join(letter * 16 for letter in row) for row in rows]))
        stock = first_pass(model, batch)
        activate_afresh(KERNELS)
        # No wider dtype gives the padding cuDNN's values. Another kind of empty row would be off by its whole size.
        for key, ours in first_pass(model, batch).items():
            assert (ours.float() - stock[key].float()).norm() < 0.03 * stock[key].float().norm(), key
    finally:
        torch.backends.cuda.enable_cudnn_sdp(False)
    assert_shared(16 * copies)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("name", PROMPTS)
def test_generate_gives_stocks_tokens(name, options):
    def generate():
        torch.manual_seed(0)
        return model.generate(**batch, **options, max_new_tokens=4, return_dict_in_generate=True, output_logits=True)

    model, batch = small(use_cache=True, eos_token_id=None, pad_token_id=0).eval(), inputs(batch_of(PROMPTS[name][0]))
    stock = generate()
    activate_afresh(KERNELS)
    ours = generate()
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close((ours.logits, contents(cache_of(ours))), (stock.logits, contents(cache_of(stock))))
    (entry,) = [entry for entry in la.report().symbols if entry.kernel == "shared_prefix" and entry.tokens]
    assert (entry.kernel_calls, entry.stock_calls, entry.reason) == (1, 0, None)


def test_a_cache_with_earlier_tokens_is_left_to_stock():
    @torch.no_grad()
    def script(model, batch):
        with la.disabled():
            cache = cache_of(model(batch["input_ids"][:, :2], use_cache=True))
        return {"loss": model(batch["input_ids"][:, 2:], past_key_values=cache).logits + 0}

    check(small().eval(), ("abcdef", "xycdef"), 0, script, KEPT, "earlier tokens")
