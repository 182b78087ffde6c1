import pytest
import torch

from liger_autopatch.ops.loss import softmax_kernel as softmax_rows
from tests.ops.accuracy import check
from tests.ops.loss.cases import VOCABULARY, cross_entropy
from tests.ops.tensors import BF16, FP16, FP32, each_dtype


def masking_below(first):
    return lambda logits: logits.index_fill(-1, torch.arange(first, device=logits.device), -torch.inf)


@each_dtype
def test_minus_infinity_masks_a_token(dtype):
    check(cross_entropy(dtype, ignored=0).changing(logits=masking_below(50), target=lambda target: target.clamp(50)))


def test_a_whole_block_of_masked_tokens():
    block = softmax_rows.tiling(2**20, False)[1]
    case = cross_entropy(BF16, rows=(3,), width=2 * block + 3)
    check(
        case.changing(logits=masking_below(block), target=lambda target: target.clamp(block).where(target >= 0, target))
    )


@pytest.mark.parametrize("masked", [100, VOCABULARY], ids=["some labels", "whole rows"])
def test_a_masked_label_gives_stocks_infinity_or_nan(masked):
    check(cross_entropy(FP32, ignored=0, reduction="none").changing(logits=masking_below(masked)))


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("shift", [-20000, 20000])
def test_logits_far_from_zero(shift, dtype):
    check(cross_entropy(dtype, reduction="none").changing(logits=lambda logits: logits * 10 + shift))


def test_confident_predictions():
    case = cross_entropy(FP32, ignored=0, reduction="none")

    def inputs():
        logits = case.inputs()["logits"] * 5
        return {"logits": logits, "target": logits.argmax(-1)}

    check(case.but(inputs=inputs))


@pytest.mark.parametrize("width", [1, 256])
def test_vocabularies_that_fill_their_block(width):
    check(cross_entropy(BF16, width=width))


@pytest.mark.parametrize("width", [2049, 4100, 4104, 16391, 16399])
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "label_smoothing": 0.1}], ids=["mean", "smoothed"])
def test_long_rows_that_start_at_every_alignment(width, options):
    """The labels lie on the edges, which are read apart from the rest of the row."""
    case = cross_entropy(BF16, rows=(8,), width=width, **options)
    check(case.changing(target=lambda target: target.new_tensor([0, 0, 1, 6, -1, -7, -1, -9]) % width))


def test_long_rows_whose_gradient_has_another_alignment():
    check(cross_entropy(BF16, rows=(5,), width=4103, ignored=0).changing(
        logits=lambda logits: logits[:, 1:-2], target=lambda target: target.clamp(max=4099)
    ))  # fmt: skip


def test_shifted_logits_and_labels():
    check(cross_entropy(BF16).changing(logits=lambda logits: logits[:, :-1], target=lambda target: target[:, 1:]))
