"""QLoRA on bitsandbytes' 4-bit layers."""

import pytest

from tests.graphs.harness import LIGHT, assert_like_eager, dense, gradients, model_of, step, warm_up
from tests.habits.harness import with_lora
from tests.support.quantised import in_4_bits

CHECKPOINTING = pytest.mark.parametrize("checkpointing", [None, False], ids=["kept", "checkpointed"])
KERNELS = f"{LIGHT},lora,swiglu,shared_input"


def quantised(checkpointing, nested=True, **options):
    model = model_of(layers=2, checkpointing=checkpointing, **options)
    in_4_bits(model, model.model.layers, nested=nested)
    return with_lora(model, lora_dropout=0.1)


@CHECKPOINTING
@pytest.mark.parametrize(("nested", "bias"), [(True, False), (False, True)])
def test_changing_lengths(checkpointing, nested, bias):
    def script(model):
        return [step(model, dense(length, seed)) for seed, length in enumerate((7, 9, 11, 16, 5))]

    assert_like_eager(script, quantised(checkpointing, nested, attention_bias=bias), 6, KERNELS)


def rescale(model):
    state = model.model.layers[1].mlp.up_proj.base_layer.weight.quant_state
    old, state.absmax = state.absmax, state.absmax * 2
    return old


@CHECKPOINTING
def test_other_scales_between_two_steps(checkpointing):
    def script(model):
        warm_up(model)
        return rescale(model), step(model, dense())

    assert_like_eager(script, quantised(checkpointing, nested=False), 3, KERNELS)


def test_other_scales_before_a_recomputation():
    def script(model):
        warm_up(model)
        loss, old = model(**dense()).loss, rescale(model)
        loss.backward()
        return old, gradients(model)

    assert_like_eager(script, quantised(False, nested=False), 4, KERNELS)
