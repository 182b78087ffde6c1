import copy

import pytest
import torch
import transformers
from packaging.version import Version
from torch import nn

import liger_autopatch as la
from tests.support.blocks import hidden, ran, row
from tests.support.compare import DEVICE
from tests.support.configs import EXPERTS, HIDDEN
from tests.support.models import IS_STACKED, stacked_only, tiny_batch, tiny_config, tiny_model
from tests.support.steps import assert_step_matches_stock

OTHERS = ["qwen2_moe", "qwen3_moe", "deepseek_v3", "glm4_moe", "olmoe", "granitemoe", "gpt_oss"]
FAMILIES = ["mixtral", *(pytest.param(family, marks=pytest.mark.slow) for family in OTHERS)]
WITHOUT_AUXILIARY_LOSS = {"deepseek_v3", "glm4_moe"}


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_router_logits_and_router_gradients_are_stocks(patched, family):
    options = {} if family in WITHOUT_AUXILIARY_LOSS else {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    if family == "granitemoe" and Version(transformers.__version__) < Version("5.27"):
        options = {}  # its stock code fails when asked for the auxiliary loss
    model = tiny_model(family, **options)
    assert_step_matches_stock(model)
    if IS_STACKED:
        assert ran()["moe"], la.report()
    else:
        assert ran()["swiglu"] or family in ("granitemoe", "gpt_oss"), la.report()
    if options:
        with la.disabled():
            stock = model(**tiny_batch(model)).aux_loss
        torch.testing.assert_close(model(**tiny_batch(model)).aux_loss, stock)


def _built(**options):
    return transformers.AutoModelForCausalLM.from_config(tiny_config("mixtral"), **options).to(DEVICE)


@stacked_only
@pytest.mark.parametrize("choice", ["eager", "batched_mm", "grouped_mm"])
def test_an_implementation_chosen_at_loading_is_respected(patched, choice):
    model = copy.deepcopy(_built(experts_implementation=choice))
    model(**tiny_batch(model))
    assert not ran()["moe"]
    assert f"the {choice} experts implementation was chosen" in row("MixtralExperts", "moe").reason


@stacked_only
@pytest.mark.parametrize("choice", ["eager", "grouped_mm"])
def test_an_implementation_chosen_later_is_respected(patched, choice):
    model = _built()
    model(**tiny_batch(model))
    model.set_experts_implementation("batched_mm")  # transformers ignores a request for the one already in use
    model.set_experts_implementation(choice)
    model(**tiny_batch(model))
    assert row("MixtralExperts", "moe").stock_calls == ran()["moe"] > 0


@stacked_only
def test_generating_saving_and_loading_make_no_choice(patched, tmp_path):
    model = _built()
    model.generate(tiny_batch(model, 1)["input_ids"], max_new_tokens=2, do_sample=False)
    model.save_pretrained(tmp_path)
    for each in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)):
        before = ran()["moe"]
        each(**tiny_batch(each))
        assert ran()["moe"] > before, la.report()


def _experts():
    return tiny_model("mixtral").model.layers[0].mlp.experts


def _assert_routed_like_stock(experts, index):
    def results():
        x, weights = hidden(shape=(len(index), HIDDEN)).requires_grad_(), hidden(1, shape=index.shape).requires_grad_()
        # Expert parallelism gives a token that belongs to another rank a weight of zero.
        y = experts(x, index.to(DEVICE), weights * (index < EXPERTS).to(DEVICE))
        return y, *torch.autograd.grad(y, (x, weights, *experts.parameters()), hidden(2, shape=y.shape))

    with la.disabled():
        stock = results()
    torch.testing.assert_close(results(), stock, rtol=1e-4, atol=1e-5)


@stacked_only
@pytest.mark.parametrize(
    "index",
    [[[0, 1], [1, 3], [3, 0]], [[2], [2], [2]], [[0, EXPERTS], [EXPERTS, EXPERTS], [3, 1]], [[EXPERTS, EXPERTS]] * 3],
    ids=["an idle expert", "one expert", "tokens of other ranks", "no token of this rank"],
)
def test_uneven_routing(patched, index):
    experts = _experts()
    experts._is_expert_parallel = True
    _assert_routed_like_stock(experts, torch.tensor(index))
    assert ran()["moe"] == 1


@stacked_only
def test_another_activation_or_a_hook_on_it_goes_to_stock(patched):
    experts, index = _experts(), torch.tensor([[0, 1], [1, 3], [3, 0]])
    _assert_routed_like_stock(experts, index)
    with experts.act_fn.register_forward_hook(lambda module, args, y: y * 2):
        _assert_routed_like_stock(experts, index)
    experts.act_fn = nn.Tanhshrink()
    _assert_routed_like_stock(experts, index)
    assert (ran()["moe"], row("MixtralExperts", "moe").stock_calls) == (1, 2)


@stacked_only
def test_a_narrow_default_dtype_does_not_disturb_recognition(patched):
    experts = _experts()
    torch.set_default_dtype(torch.bfloat16)
    try:
        experts(hidden(shape=(2, HIDDEN)), torch.tensor([[0], [1]], device=DEVICE), hidden(shape=(2, 1)))
    finally:
        torch.set_default_dtype(torch.float32)
    assert ran()["moe"] == 1
