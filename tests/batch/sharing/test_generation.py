"""`generate`'s first pass computes a shared prompt once, and leaves stock's KV cache for every row."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache

import liger_autopatch as la
from liger_autopatch.batch.unpadding import pattern as unpadding
from liger_autopatch.ops.attention import empty_rows
from liger_autopatch.ops.attention.operation import EmptyRows
from tests.batch.harness import KEPT, inputs, step
from tests.batch.sharing.harness import (
    KERNELS,
    assert_shared,
    batch_of,
    check,
    loss_on_everything,
    small,
    with_positions,
)
from tests.graphs.harness import assert_close
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.graphs import forced_replay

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


def like_cudnn(q, k, v, attn_mask=None, sdpa=F.scaled_dot_product_attention, **options):
    """A query that sees no key attends to its whole row."""
    return sdpa(q, k, v, attn_mask if attn_mask is None else attn_mask | ~attn_mask.any(-1, keepdim=True), **options)


@pytest.mark.parametrize("script", [first_pass, loss_on_everything])
@pytest.mark.parametrize("name", PROMPTS)
def test_padding_that_attends_to_its_whole_row_is_replayed(monkeypatch, name, script):
    rows, copies = PROMPTS[name]
    model, batch = small(), with_positions(batch_of(rows))
    with mock.patch.object(F, "scaled_dot_product_attention", like_cudnn):
        stock = step(model, batch, script)
    monkeypatch.setattr(empty_rows, "_found", {})
    monkeypatch.setattr(empty_rows, "_try", lambda _: EmptyRows.ALL)
    monkeypatch.setattr(unpadding, "LEAST_SHARE", 1.0)
    activate_afresh(f"{KERNELS},replay")
    with forced_replay():
        for _ in range(4):
            assert_close(step(model, batch, script), stock, 2e-5)
    assert_shared(copies)
    assert kernel_calls(la.report())["replay"] >= 2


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
