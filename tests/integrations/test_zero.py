"""The order in which ZeRO gets gradients, without DeepSpeed. `test_distributed.py` runs the real one."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType

import pytest
import torch

import liger_autopatch
from liger_autopatch.core.selection import selection
from liger_autopatch.integrations.zero import optimizers
from liger_autopatch.integrations.zero.queues import MOST_MISSES, ROUND, AgreeingQueue

# A tower is listed after the text model but gets its gradients last, and weights 100 to 109 are never used.
TEXT, TOWER = list(range(99, -1, -1)), list(range(149, 109, -1))
LAYER = 10


def _shuffled_in_layers(numbers, seed):
    layers = [numbers[at : at + LAYER] for at in range(0, len(numbers), LAYER)]
    generator = random.Random(seed)
    return [number for layer in layers for number in generator.sample(layer, len(layer))]


def _on_two_ranks(passes):
    """For each pass: the order of the reductions, the most gradients held, and the meetings. The ranks must agree."""
    barrier, hands = threading.Barrier(2, timeout=30), [None, None]

    def run(rank):
        def held_by_all(held):
            meetings.append(held)
            hands[rank] = set(held)
            barrier.wait()
            common = list(hands[0] & hands[1])
            barrier.wait()
            return common

        queue, outcomes = AgreeingQueue(held_by_all), []
        for step, numbers in enumerate(passes):
            reduced, meetings, most = [], [], 0
            for number in _shuffled_in_layers(numbers, 2 * step + rank):
                queue.add(number, partial(reduced.append, number))
                most = max(most, len(queue.held))
            queue.flush()
            assert sorted(reduced) == sorted(numbers)
            outcomes.append((reduced, most, len(meetings)))
        return outcomes

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert [outcome[0] for outcome in first] == [outcome[0] for outcome in second]
    return first


def test_ranks_reduce_in_one_order_hold_little_and_meet_only_in_the_first_pass():
    _, most, meetings = zip(*_on_two_ranks([TEXT + TOWER, TEXT + TOWER, TEXT, TEXT + TOWER]), strict=True)
    assert max(most) <= 2 * (LAYER + ROUND)
    assert meetings[0] and not any(meetings[1:])


def test_ranks_keep_meeting_if_the_weights_in_use_keep_changing():
    passes = [TEXT[: LAYER * step] + TEXT[LAYER * (step + 1) :] for step in range(9)]
    for _, most, meetings in _on_two_ranks(passes)[2 * MOST_MISSES :]:
        assert meetings and most <= 2 * (LAYER + ROUND)


@pytest.fixture
def stage_2(monkeypatch):
    """A stand-in for the optimizer's class, in a job that seems to have several ranks."""

    class Optimizer:
        partition_gradients, dp_process_group = True, None

        def __init__(self):
            self.bit16_groups, self.log = [[torch.tensor(number) for number in range(3)]], []

        def get_gradient_for_reduction(self, param):
            return param

        def reduce_independent_p_g_buckets_and_remove_grads(self, param, i):
            self.log.append(int(param))

        def independent_gradient_partition_epilogue(self):
            self.log.append("epilogue")

    module = ModuleType("deepspeed.runtime.zero.stage_1_and_2")
    module.DeepSpeedZeroOptimizer = Optimizer
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(optimizers, "_has_several_ranks", lambda: True)
    yield Optimizer
    liger_autopatch.deactivate()


@pytest.mark.parametrize("comes_first", [False, True])
def test_an_optimizer_is_ordered_whether_it_or_the_kernels_come_first(stage_2, comes_first):
    optimizer = stage_2() if comes_first else None
    liger_autopatch.apply(torch.nn.Linear(2, 2))
    optimizer = optimizer or stage_2()
    with liger_autopatch.disabled():
        for number in (1, 0, 2):
            optimizer.reduce_independent_p_g_buckets_and_remove_grads(optimizer.bit16_groups[0][number], 0)
        optimizer.independent_gradient_partition_epilogue()
    assert optimizer.log == [2, 1, 0, "epilogue"]


def test_no_kernel_runs_while_an_unknown_optimizer_lives(stage_2):
    del stage_2.independent_gradient_partition_epilogue
    liger_autopatch.activate("rms_norm")
    optimizer = stage_2()
    assert selection.disabled
    assert optimizers.UNKNOWN in str(liger_autopatch.report())
    del optimizer
    gc.collect()
    assert not selection.disabled
