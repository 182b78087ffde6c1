"""QLoRA on bitsandbytes' 4-bit layers."""

import pytest
import torch

from tests.batch import harness as unpad
from tests.graphs.harness import LIGHT, assert_like_eager, dense, gradients, model_of, step, warm_up
from tests.habits.harness import with_lora
from tests.ops.launches import recorded_launches
from tests.support.compare import DEVICE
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


def test_padded_batches_under_autocast_draw_only_bit_masks():
    def script(model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return [unpad.step(model, unpad.padded(seed=seed), unpad.trainers_loss) for seed in range(4)]

    model = model_of(checkpointing=False)
    in_4_bits(model, model.model.layers, dtype=torch.bfloat16)
    model, tolerance = with_lora(model, lora_dropout=0.1), 4 * torch.finfo(torch.bfloat16).eps
    with recorded_launches() as names:
        assert_like_eager(script, model, None, f"{KERNELS},attention,unpad", tolerance)
    masked = {name for name in names if name.startswith(("masked_", "_dropout_"))}
    assert masked == {"_dropout_bits", "masked_low_rank", "masked_gradient_of_a", "masked_gradient_of_x"}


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
