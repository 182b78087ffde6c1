"""With the speed thresholds on, as users have them: large tensors reach the kernels, and small ones say why not.

Each model is large only where its threshold looks, and in few, wide rows, which the interpreter is quickest at.
"""

import functools
import re

import pytest
import torch
from transformers import AutoModel

import liger_autopatch as la
from liger_autopatch.core import runtime
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, assert_accurate, kernel_calls
from tests.support.models import tiny_batch, tiny_model
from tests.support.reference import fp64_tolerated, precise_copy
from tests.support.routing import Routing
from tests.support.steps import assert_step_matches_stock

WIDE = 2**14
LOSS = "fused_linear_cross_entropy"
both_dtypes = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)


def activate_as_users_do(kernels="all"):
    activate_afresh(kernels)
    runtime.THRESHOLDS = True


def batches_of(tokens):
    return functools.partial(tiny_batch, batch_size=2, length=tokens // 2)


def rows_of(kernel):
    rows = [row for row in la.report().as_dict()["symbols"] if row["kernel"] == kernel]
    assert rows, f"{kernel} is not in the report:\n{la.report()}"
    return rows


def assert_every_call_ran(*kernels):
    for kernel in kernels:
        assert all(row["kernel_calls"] and not row["stock_calls"] for row in rows_of(kernel)), la.report()


def assert_too_small(*kernels):
    for kernel in kernels:
        for row in rows_of(kernel):
            assert row["stock_calls"] and not row["kernel_calls"], la.report()
            assert re.search("small|size|few", row["reason"]), la.report()


@torch.no_grad()
def assert_inference_matches_stock(model, tokens):
    input_ids, routing = tiny_batch(model, batch_size=1, length=tokens)["input_ids"], Routing()
    with la.disabled(), routing.recorded(), fp64_tolerated():
        reference = precise_copy(model)(input_ids).logits
    with la.disabled(), routing.replayed():
        stock = model(input_ids).logits
    with routing.replayed():
        assert_accurate(model(input_ids).logits, stock, reference, "logits")


@both_dtypes
@pytest.mark.parametrize(
    ("selection", "logits", "running"),
    [
        ("all", 2**22, (LOSS, "tied_embedding", "rms_norm", "rope", "swiglu")),
        pytest.param("cross_entropy", 2**25, ("cross_entropy",), marks=pytest.mark.gpu),
    ],
    ids=["fused", "unfused"],
)
def test_large_logits_reach_the_loss_kernel(dtype, selection, logits, running):
    model = tiny_model("llama", dtype=dtype, num_hidden_layers=1, vocab_size=WIDE, tie_word_embeddings=True)
    activate_as_users_do(selection)
    assert_step_matches_stock(model, batches_of(logits // WIDE))
    assert_every_call_ran(*running)


@both_dtypes
def test_a_large_activation_reaches_its_kernel(dtype):
    model = tiny_model("arcee", dtype=dtype, num_hidden_layers=1, intermediate_size=WIDE)
    activate_as_users_do("activation")
    if DEVICE.type == "cpu":  # backward would take the interpreter another half a minute
        assert_inference_matches_stock(model, 2**22 // WIDE)
    else:
        assert_step_matches_stock(model, batches_of(2**22 // WIDE))
    assert_every_call_ran("activation")


# The interpreter gets the final norm alone, as each takes it ten seconds. It also adds up a backward row one value
# after another, where a GPU adds a tree, so at this width its fp32 is no judge of the kernel.
@pytest.mark.parametrize(
    ("dtype", "layers"),
    [(torch.bfloat16, 0), *(pytest.param(d, 1, marks=pytest.mark.gpu) for d in (torch.float32, torch.bfloat16))],
    ids=str,
)
def test_large_layer_norms_reach_their_kernel(dtype, layers):
    model = tiny_model("starcoder2", AutoModel, dtype, num_hidden_layers=layers, hidden_size=WIDE, head_dim=16)
    # At this width the builder's weights would saturate the attention, which magnifies every rounding.
    with torch.no_grad():
        for weight in model.layers.parameters():
            weight *= 1 / 16 if weight.shape[1:] == (WIDE,) else 1

    def batch(model, seed):
        return {"input_ids": batches_of(2**23 // WIDE)(model, seed=seed)["input_ids"]}

    activate_as_users_do("layer_norm,residual_norm")
    assert_step_matches_stock(model, batch)
    assert_every_call_ran("layer_norm", *["residual_norm"] * layers)


@pytest.mark.parametrize(
    ("model_type", "too_small", "running"),
    [
        ("arcee", {LOSS, "activation", "cross_entropy"}, {"rms_norm", "rope"}),
        ("starcoder2", {LOSS, "layer_norm"}, {"rope"}),
    ],
)
def test_small_tensors_run_stock_and_say_why(model_type, too_small, running):
    model = tiny_model(model_type)
    activate_as_users_do("all,-residual_norm")  # a norm that is fused with its add has no threshold
    assert_step_matches_stock(model)
    assert_too_small(*too_small)
    assert running <= set(kernel_calls(la.report())), la.report()


@pytest.fixture
def mixture():
    model = tiny_model("mixtral", num_hidden_layers=1)
    if not any(weight.dim() == 3 for weight in model.parameters()):
        pytest.skip("this transformers keeps each expert in a module of its own")
    return model


def test_experts_train_on_their_kernel_at_any_size(mixture):
    activate_as_users_do()
    assert_step_matches_stock(mixture, batches_of(6))
    assert_every_call_ran("moe")


@pytest.mark.parametrize(("tokens", "check"), [(64, assert_every_call_ran), (1, assert_too_small)])
def test_experts_serve_a_prompt_but_not_one_token(mixture, tokens, check):
    activate_as_users_do()
    assert_inference_matches_stock(mixture, tokens)
    check("moe")


def test_a_decoding_step_runs_only_the_kernels_that_save_the_host_time():
    model = tiny_model("llama").eval()
    activate_as_users_do()
    assert_inference_matches_stock(model, 1)
    assert set(kernel_calls(la.report())) >= {"rms_norm", "rope"}
    first = kernel_calls(la.report())["swiglu"]  # a class is inspected in its first call
    assert_inference_matches_stock(model, 1)
    assert kernel_calls(la.report())["swiglu"] == first
    assert_inference_matches_stock(model, 8)
    assert kernel_calls(la.report())["swiglu"] > first
