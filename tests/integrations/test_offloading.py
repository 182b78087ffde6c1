"""`device_map` with offloading, where a weight exists only during its own module's call."""

import pytest
import torch

from tests.integrations.loops import batch, own_loss, train, written_loss
from tests.integrations.offloading import load_offloaded, offloaded_training
from tests.integrations.runs import BODY, LOGPROBS, LOSS, compare

pytest.importorskip("accelerate")


@pytest.mark.parametrize(
    ("loss_of", "kernel"), [(own_loss, LOSS), pytest.param(written_loss, LOGPROBS, marks=pytest.mark.slow)]
)
def test_training_through_an_offloaded_layer_and_head(tmp_path, loss_of, kernel):
    run = compare(lambda: offloaded_training(tmp_path, "disk", loss_of))
    run.assert_same()
    run.assert_ran(*BODY, kernel)
    assert len(run.full_logits) == 1


@pytest.mark.slow
def test_generating_after_training(tmp_path):
    def job():
        model = load_offloaded(tmp_path, "disk").requires_grad_(False)
        model.model.layers[0].requires_grad_(True)
        results = train(model.train(), batches=[batch(0)])
        prompt = batch(9)["input_ids"]
        tokens = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, use_cache=True)
        return results | {"tokens": tokens}

    run = compare(job)
    run.assert_same()
    run.assert_ran(*BODY, LOSS)
