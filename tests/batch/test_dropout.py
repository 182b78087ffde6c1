"""Where padding is skipped, adapters get bit masks that follow each token's place in the batch."""

import contextlib
import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import liger_autopatch as la
from liger_autopatch.core.runtime import KernelError
from liger_autopatch.ops.attention import operation as attention
from liger_autopatch.ops.linear import bit_masks, children, flat_dropout, masked_kernels
from liger_autopatch.ops.linear import operation as projections
from liger_autopatch.ops.mlp import tiled as tiled_mlp
from tests.batch.harness import (
    BACKWARD,
    KEPT,
    LEFT,
    MODES,
    NEVER,
    RIGHT,
    expecting,
    noise_like,
    padded,
    step,
    trainers_loss,
)
from tests.graphs.harness import assert_close, model_of
from tests.habits.harness import offloading, with_lora
from tests.habits.test_selective_checkpointing import MATMULS, saving_everything, selectively
from tests.support.activation import activate_afresh
from tests.support.blocks import ran
from tests.support.compare import DEVICE, pooled_differences
from tests.support.reference import fp64_tolerated, precise_copy

pytestmark = pytest.mark.usefixtures("quick_attention")
KERNELS, RATE = "attention,unpad,lora,shared_input,swiglu,rms_norm,residual_norm", 0.25
ORDER = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SEED = torch.tensor([11, 12], device=DEVICE)
RUN_ATTENTION = attention.run
checkpointed = pytest.mark.parametrize("reentrant", [None, False, True])


def adapted(reentrant=None, layers=1, **options):
    return with_lora(model_of(layers=layers, checkpointing=reentrant), lora_dropout=RATE, **options).train()


@pytest.fixture
def draws():
    """Lists the bit masks, and fails if an adapter draws one of torch's."""
    assert bit_masks.can_draw(SEED.device)
    made, draw = [], bit_masks.draw

    def listed(*args):
        made.append(draw(*args))
        return made[-1]

    with (
        mock.patch.object(bit_masks, "draw", listed),
        mock.patch.object(children, "draw_mask", side_effect=AssertionError),
    ):
        yield made


class ReferenceDropout(nn.Module):
    def __init__(self, adapter):
        super().__init__()
        self.adapter = adapter

    def forward(self, x):
        places = torch.arange(x.shape[:2].numel(), device=x.device).view(x.shape[:2])
        return x * bit_masks.reference(SEED, places, self.adapter, x.shape[2], RATE) / (1 - RATE)


def assert_stocks_with_these_masks(model, script, mode, rows=LEFT, kernels=KERNELS):
    """Stock runs on the padded batch, and its adapters drop what the reference says for `SEED`."""
    __tracebackhide__ = True
    stock = copy.deepcopy(model)
    for name, module in stock.named_modules():
        if (own := name.rpartition(".")[2]) in ORDER:
            module.lora_dropout["default"] = ReferenceDropout(ORDER.index(own) + 1)
    precise = precise_copy(stock)
    activate_afresh(kernels)

    def trial(seed):
        with la.disabled():
            expected = step(stock, padded(rows, seed), script)
            with fp64_tolerated():
                exact = step(precise, padded(rows, seed), script)
        with expecting(mode), mock.patch.object(flat_dropout, "draw_seed", return_value=SEED):
            return step(model, padded(rows, seed), script), expected, exact

    differences = pooled_differences(map(trial, range(8)))
    assert not differences, differences


@checkpointed
@pytest.mark.parametrize("mode", MODES)
def test_both_modes_drop_by_the_place_in_the_batch(draws, mode, reentrant):
    assert_stocks_with_these_masks(adapted(reentrant), MODES[mode], mode)
    assert draws and ran()["shared_input"]


@checkpointed
def test_a_gradient_on_the_padding(draws, reentrant):
    def script(model, batch):
        logits = model(**batch).logits
        return {"loss": (logits * noise_like(logits)).sum()}

    assert_stocks_with_these_masks(adapted(reentrant), script, KEPT, RIGHT)


@pytest.mark.parametrize(("ranks", "launches"), [({}, 4), ({"k_proj": 8}, 6), ({"up_proj": 72}, 4)], ids=str)
def test_in_bf16_adapters_that_are_alike_share_a_launch(draws, ranks, launches):
    model = adapted(rank_pattern=ranks, alpha_pattern={name: 2 * rank for name, rank in ranks.items()}).bfloat16()
    assert_stocks_with_these_masks(model, trainers_loss, NEVER)
    names = "masked_low_rank", "masked_gradient_of_a", "masked_gradient_of_x"
    spies = {name: mock.Mock(wraps=getattr(masked_kernels, name)) for name in names}
    model.enable_input_require_grads()
    with mock.patch.multiple(masked_kernels, **spies):
        step(model, padded(), trainers_loss)
    assert [spy.call_count for spy in spies.values()] == [launches] * 3


def test_a_tiled_mlp(draws, monkeypatch):
    model = adapted()
    monkeypatch.setattr(tiled_mlp, "TILED_ABOVE", 0)
    monkeypatch.setattr(tiled_mlp, "SLICE_BYTES", 5 * 2 * 4 * model.config.intermediate_size)
    assert_stocks_with_these_masks(model, trainers_loss, NEVER, kernels=f"{KERNELS},tiled_mlp")
    assert ran()["tiled_mlp"]


def test_a_second_derivative(draws):
    def script(model, batch):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        grads = torch.autograd.grad(trainers_loss(model, batch)["loss"], trained, create_graph=True)
        return {"loss": sum(grad.square().sum() for grad in grads)}

    model = with_lora(model_of(attn_implementation="eager"), lora_dropout=RATE).train()
    assert_stocks_with_these_masks(model, script, NEVER, RIGHT)


@pytest.mark.parametrize("policy", [MATMULS, saving_everything], ids=["matmuls", "everything"])
def test_selective_checkpointing(draws, policy):
    assert_stocks_with_these_masks(selectively(adapted(), policy), trainers_loss, NEVER)


def seeded(model, script=trainers_loss, seed=1):
    torch.manual_seed(seed)
    return step(model, padded(), script) | {"next draw": torch.rand((), device=DEVICE)}


@checkpointed
def test_a_seed_gives_the_same_masks_in_both_modes_and_without_gradients(draws, reentrant):
    """Gradient caching first runs without gradients, where no adapters are computed together."""
    model = adapted(reentrant, layers=2)
    activate_afresh(KERNELS)
    with expecting(NEVER):
        expected = seeded(model)
    with expecting(BACKWARD):
        ours = seeded(model, MODES[BACKWARD])
    assert_close({name: ours[name] for name in expected}, expected, 2e-5)
    for script in MODES.values():
        with torch.no_grad():
            assert_close(seeded(model, script)["loss"], expected["loss"], 2e-6)
    assert seeded(model, seed=2)["loss"] != expected["loss"]


def test_an_adapter_whose_base_is_called_by_itself_gets_the_same_mask(draws):
    model = adapted()
    activate_afresh(KERNELS)
    expected = seeded(model)
    with mock.patch("liger_autopatch.ops.linear.lora_pattern.base_linear", return_value=None):
        activate_afresh(KERNELS)
        assert_close(seeded(model), expected, 2e-5)
    assert len(draws) == 14 and all(map(torch.equal, draws[:7], draws[7:]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_from_offloaded_inputs(draws, reentrant):
    def offloaded(model, batch):
        with offloading():
            return trainers_loss(model, batch)

    activate_afresh(KERNELS)
    assert_close(seeded(adapted(reentrant), offloaded), seeded(adapted()), 2e-5)


def test_layers_and_steps_get_other_masks_and_a_resumed_run_repeats_them(draws):
    model, generator = adapted(layers=2), torch.cuda if DEVICE.type == "cuda" else torch
    activate_afresh(KERNELS)
    seeded(model)
    state = generator.get_rng_state()
    step(model, padded(), trainers_loss)
    assert len(draws) == 28 and not any(itertools.starmap(torch.equal, itertools.combinations(draws, 2)))
    activate_afresh(KERNELS)
    generator.set_rng_state(state)
    step(copy.deepcopy(model), padded(), trainers_loss)
    assert len(draws) == 42 and all(map(torch.equal, draws[14:28], draws[28:]))


def failing(module, name):
    return mock.patch.object(module, name, side_effect=KernelError("kernel failed"))


@pytest.fixture
def real_attention(quick_attention, monkeypatch):
    monkeypatch.setattr(attention, "run", RUN_ATTENTION)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("reentrant", "when"), [(False, "forward"), (True, "forward"), (True, "backward")])
def test_adapters_keep_their_masks_when_their_kernel_fails(draws, mode, reentrant, when):
    activate_afresh(KERNELS)
    expected = seeded(adapted(), MODES[mode])
    assert ran()["lora"]
    with contextlib.ExitStack() as stack:

        def script(model, batch):
            if when == "forward":
                stack.enter_context(failing(projections, "run"))
            results = MODES[mode](model, batch)
            if when == "backward":
                stack.enter_context(failing(projections, "run"))
            return results

        ours = seeded(adapted(reentrant), script)
    assert_close(ours, expected, 2e-5)
    assert "kernel failed" in str(la.report())


def test_the_masks_stay_the_same_when_their_own_kernel_fails(draws):
    activate_afresh(KERNELS)
    expected = seeded(adapted())
    with failing(bit_masks, "draw") as failed:
        assert_close(seeded(adapted(reentrant=True)), expected, 2e-5)
    assert len(draws) == 7 and failed.call_count == 14


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_attention_that_fails_in_forward_is_recomputed_with_the_same_masks(real_attention, mode, reentrant):
    def run(checkpointing):
        activate_afresh(KERNELS)
        with failing(attention, "_operation"), expecting(mode):
            results = seeded(model_of(checkpointing=checkpointing, attention_dropout=RATE), MODES[mode])
        assert "kernel failed" in str(la.report())
        return results

    assert_close(run(reentrant), run(None), 2e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change", ["attention fails", "disabled"])
def test_a_reentrant_checkpoint_that_would_draw_other_masks_is_an_error(real_attention, mode, change):
    model = with_lora(model_of(checkpointing=True, attention_dropout=RATE), lora_dropout=RATE).train()
    activate_afresh(KERNELS)
    with expecting(mode):
        seeded(model, MODES[mode])
    loss = MODES[mode](model, padded())["loss"]
    assert ran()["attention"] and ran()["lora"]
    changed = la.disabled() if change == "disabled" else failing(attention, "_operation")
    with changed, pytest.raises(RuntimeError, match="other dropout masks"):
        loss.backward()


@pytest.mark.parametrize("reason", ["no padding", "no unpad", "no kernel"])
def test_otherwise_the_masks_are_stocks(reason):
    model = adapted()
    batch = padded(("11111111",) * 2 if reason == "no padding" else RIGHT)
    activate_afresh(KERNELS.replace("unpad,", "") if reason == "no unpad" else KERNELS)
    run = functools.partial(step, model, batch, trainers_loss)
    with (
        mock.patch.object(bit_masks, "can_draw", return_value=reason != "no kernel"),
        mock.patch.object(bit_masks, "draw", side_effect=AssertionError),
        mock.patch.object(children, "draw_mask", wraps=children.draw_mask) as by_torch,
    ):
        torch.manual_seed(0)
        ours = run()
    assert by_torch.call_count == 7
    if reason != "no kernel":  # On a flat row, torch's masks are for that row.
        with la.disabled():
            torch.manual_seed(0)
            assert_close(ours, run(), 2e-5)
