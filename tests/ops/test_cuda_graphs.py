"""A step that stock can capture can be captured, and its replays follow new inputs."""

import pytest
import torch

from tests.ops.accuracy import TRIALS, random_like, step, widened
from tests.ops.catalogue import each_operation
from tests.ops.launches import recorded_launches
from tests.ops.loss.cases import cross_entropy, fused_loss
from tests.ops.tensors import BF16
from tests.support.compare import pooled_differences

pytestmark = pytest.mark.gpu


def check_replays(case, replayed=None):
    """Captures forward and backward on the inputs of `case`, and replays them on those of `replayed`."""
    static = case.inputs()
    seeds = [random_like(y) for y in case.call(case.stock, static)]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(case, case.ours, static, seeds)
    with recorded_launches() as launches, torch.cuda.graph(graph, stream=stream):
        ours = step(case, case.ours, static, seeds)
    assert {*case.forward, *case.backward} <= set(launches)

    def trial():
        for name, x in (replayed or case).inputs().items():
            static[name].copy_(x)
        graph.replay()
        return ours, step(case, case.stock, static, seeds), step(case, case.reference, widened(static), seeds)

    problems = pooled_differences(trial() for _ in range(TRIALS))
    assert not problems, problems


@each_operation
def test_replay(build):
    check_replays(build(BF16))


@pytest.mark.parametrize("loss", [cross_entropy, fused_loss])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_replay_of_a_loss_with_class_weights(loss, reduction):
    check_replays(loss(BF16, reduction=reduction, class_weights=True))


@pytest.mark.parametrize("loss", [cross_entropy, fused_loss])
def test_replay_with_every_label_ignored(loss):
    check_replays(loss(BF16), loss(BF16).changing(target=lambda target: torch.full_like(target, -100)))
