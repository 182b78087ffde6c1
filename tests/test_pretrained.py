"""A real checkpoint on real text: its outliers and sharp attention are what random weights lack."""

import statistics
from collections import defaultdict

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, error_norms, excess_error, kernel_calls, structural_difference
from tests.support.decoding import decoded, forced_decoding, generate
from tests.support.reference import fp64_tolerated, precise_copy
from tests.support.steps import _require_agreement, run_step

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The opening of Jane Austen's Pride and Prejudice.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife. However little known the feelings or views of such a man may be on his first entering a neighbourhood, "
    "this truth is so well fixed in the minds of the surrounding families, that he is considered as the rightful "
    'property of some one or other of their daughters. "My dear Mr. Bennet," said his lady to him one day, "have you '
    'heard that Netherfield Park is let at last?" Mr. Bennet replied that he had not. "But it is," returned she; "for '
    'Mrs. Long has just been here, and she told me all about it." Mr. Bennet made no answer. "Do not you want to know '
    'who has taken it?" cried his wife impatiently. "You want to tell me, and I have no objection to hearing it." This '
    'was invitation enough. "Why, my dear, you must know, Mrs. Long says that Netherfield is taken by a young man of '
    "large fortune from the north of England; that he came down on Monday in a chaise and four to see the place."
)
LENGTH = 24
LEAST_PASSAGES = {torch.float32: 1, torch.bfloat16: 6}


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"])
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")


def differences_over(passages, model, least):
    """The accuracy rule on each result's typical passage: the geometric mean of our error over stock's.

    In bf16, where the roundings happen to fall can multiply one passage's error, in plain PyTorch too, and a sum of
    errors would be that passage's alone. A fault shows in every passage. At least `least` are judged, and then more
    while any result fails.
    """
    reference_model, ratios = precise_copy(model), defaultdict(list)
    for count, passage in enumerate(passages, 1):
        batch = {"input_ids": passage[None], "labels": passage[None]}
        with la.disabled():
            with fp64_tolerated():
                reference = run_step(reference_model, batch)
            stock = run_step(model, batch)
        _require_agreement(stock, reference, model.dtype)
        ours = run_step(model, batch)
        for name in stock | ours:
            assert structural_difference(ours.get(name), stock.get(name)) is None, name
            our_error, stock_error, size = error_norms(ours[name], stock[name], reference[name])
            one_rounding = size * torch.finfo(stock[name].dtype).eps / 4  # either side can be exact by luck
            ratios[name].append(max(our_error, one_rounding) / stock_error)
        typical = {name: statistics.geometric_mean(each) for name, each in ratios.items()}
        differences = {name: problem for name, ratio in typical.items() if (problem := excess_error(ratio, 1.0, 1.0))}
        if count >= least and not differences:
            break
    return differences


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pretrained_model_gives_stock_loss_and_gradients(patched, folder, dtype, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE).train()
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    passages = tokens[0].unfold(0, LENGTH, LENGTH)

    # The loss casts logits to fp32. With real logits that is most of stock's error, which the reference must not share.
    narrow, vocabulary = torch.Tensor.float, (model.config.vocab_size,)
    monkeypatch.setattr(
        torch.Tensor, "float", lambda x: x if x.dtype == torch.float64 and x.shape[-1:] == vocabulary else narrow(x)
    )
    differences = differences_over(passages, model, LEAST_PASSAGES[dtype])
    assert not differences, "\n".join(f"{name}: {problem}" for name, problem in differences.items())
    assert {"rms_norm", "rope", "swiglu", "fused_linear_cross_entropy"} <= set(kernel_calls(la.report())), la.report()
    opening = passages[:1]
    assert model(opening, labels=opening).loss < 4, "a trained model finds this text far likelier than chance"


@pytest.mark.slow
def test_pretrained_model_gives_stock_greedy_text(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    batch = tokenizer(["The capital of France is", TEXT[:43]], return_tensors="pt", padding=True).to(DEVICE)
    expected = tokenizer.batch_decode(generate(model, batch, 16))
    activate_afresh("decode")
    with forced_decoding():
        assert tokenizer.batch_decode(generate(model, batch, 16)) == expected
    assert "Paris" in expected[0] and decoded() == 14 * model.config.num_hidden_layers
