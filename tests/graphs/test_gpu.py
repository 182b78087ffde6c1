"""Long jobs on real graphs."""

import copy
import random

import pytest
import torch

from tests.batch.harness import padded, trainers_loss
from tests.graphs.harness import graphs, model_of, replays
from tests.habits.harness import with_lora
from tests.support.activation import activate_afresh
from tests.support.compare import assert_accurate

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def train(model, steps, autocast):
    """Yields each step's loss, on padded batches of changing lengths."""
    lengths = random.Random(0)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    torch.manual_seed(1)
    for seed in range(steps):
        rows = [lengths.randint(4, 40) for _ in range(3)]
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = trainers_loss(model, padded([("1" * row).ljust(max(rows) + 4, "0") for row in rows], seed))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


@pytest.mark.parametrize("checkpointing", [None, False], ids=["kept", "checkpointed"])
def test_200_steps_with_lora_dropout_end_where_eager_does(checkpointing):
    start = with_lora(model_of(layers=2, checkpointing=checkpointing), lora_dropout=0.1)

    def losses_and_updates(kernels, autocast):
        activate_afresh(kernels)
        losses = torch.stack(list(train(model := copy.deepcopy(start), 200, autocast)))
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        return losses, torch.cat([(new - old).flatten() for new, old in pairs if new.requires_grad])

    reference, eager = losses_and_updates("all,-replay", False), losses_and_updates("all,-replay", True)
    ours = losses_and_updates("all", True)
    assert replays() > 2 * 180
    for name, *results in zip(("losses", "updates"), ours, eager, reference, strict=True):
        assert_accurate(*results, name)


def test_graphs_and_memory_level_off():
    activate_afresh()
    model, held = with_lora(model_of(layers=2, checkpointing=False)), []
    for count, _ in enumerate(train(model, 1000, True), 1):
        if count % 500 == 0:
            held.append((graphs(), torch.cuda.memory_reserved()))
    assert held[0] == held[1] and held[0][0] > 0
