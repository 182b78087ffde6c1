"""A hybrid's flash attention keeps to the document boundaries that its scans get."""

import pytest
import torch

from tests.ops.scan.harness import SCANS, hybrid
from tests.ops.scan.test_models import LENGTHS, from_5_27, packed_step, separate_step
from tests.support.activation import activate_afresh
from tests.support.flash import with_flash
from tests.support.models import tiny_batch

pytestmark = pytest.mark.usefixtures("quick_attention")


@pytest.mark.parametrize(
    ("family", "kernels", "without"),
    [
        ("lfm2", SCANS, "position_ids"),
        ("qwen3_5_text", f"{SCANS},attention", "position_ids"),
        pytest.param("granitemoehybrid", f"{SCANS},attention", "cu_seq_lens_q", marks=from_5_27),
    ],
)
def test_documents_train_as_they_would_apart(family, kernels, without, capsys):
    model = with_flash(hybrid(family))
    tokens = tiny_batch(model, 1, sum(LENGTHS))["input_ids"]
    activate_afresh(kernels)
    torch.testing.assert_close(packed_step(model, tokens, without), separate_step(model, tokens), rtol=1e-3, atol=1e-3)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_two_rows_of_documents(family):
    model = with_flash(hybrid(family))
    tokens = tiny_batch(model, 2, 5)["input_ids"]
    apart = torch.cat([model(part[None]).logits for part in tokens.flatten().split((2, 3, 4, 1))], 1)
    activate_afresh(f"{SCANS},attention")
    packed = model(tokens, seq_idx=tokens.new_tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 2]]).int()).logits
    torch.testing.assert_close(packed, apart.view_as(packed), rtol=1e-3, atol=1e-3)


def test_a_padding_mask_beside_the_boundaries_gets_a_warning(capsys):
    model = with_flash(hybrid("lfm2"))
    tokens = tiny_batch(model, 1, 5)["input_ids"]
    activate_afresh(SCANS)
    model(tokens, tokens.new_tensor([[1, 1, 1, 1, 0]]), seq_idx=tokens.new_tensor([[0, 0, 1, 1, 1]]).int())
    assert "flash attention ignores seq_idx" in capsys.readouterr().err
