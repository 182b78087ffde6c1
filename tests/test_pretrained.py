"""A real checkpoint on real text: its outliers and sharp attention are what random weights lack."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import liger_autopatch as la
from tests.support.compare import DEVICE, kernel_calls
from tests.support.steps import assert_step_matches_stock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The opening of Jane Austen's Pride and Prejudice.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife. However little known the feelings or views of such a man may be on his first entering a neighbourhood, "
    "this truth is so well fixed in the minds of the surrounding families, that he is considered as the rightful "
    "property of some one or other of their daughters."
)


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"])
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pretrained_model_gives_stock_loss_and_gradients(patched, folder, dtype, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE).train()
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids.to(DEVICE)

    def passage(_model, seed):
        window = tokens[:, 3 * seed : 3 * seed + 24]
        return {"input_ids": window, "labels": window}

    # The loss casts logits to fp32. With real logits that is most of stock's error, which the reference must not share.
    narrow, vocabulary = torch.Tensor.float, (model.config.vocab_size,)
    monkeypatch.setattr(
        torch.Tensor, "float", lambda x: x if x.dtype == torch.float64 and x.shape[-1:] == vocabulary else narrow(x)
    )
    assert_step_matches_stock(model, passage)
    assert {"rms_norm", "rope", "swiglu", "fused_linear_cross_entropy"} <= set(kernel_calls(la.report())), la.report()
    assert model(**passage(model, 0)).loss < 4, "a trained model finds this text far likelier than chance"
