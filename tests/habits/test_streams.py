"""Deferred logits in CUDA graphs and on other streams."""

import pytest
import torch

import liger_autopatch as la
from tests.habits.harness import LOSS, model_of
from tests.support.blocks import ran
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch

pytestmark = pytest.mark.gpu
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def forward(patched):
    model = model_of().eval().requires_grad_(False)
    mask = torch.ones(12, 12, dtype=torch.bool, device=DEVICE).tril().expand(2, 1, -1, -1).contiguous()

    def run(ids, **options):
        return model(ids, attention_mask=mask, **options)

    run.batches = [tiny_batch(model, seed=seed)["input_ids"] for seed in range(3)]
    with la.disabled():
        run.stock = [run(ids, labels=ids) for ids in run.batches]
    return run


def captured(work):
    """The graph and its static result, by torch's recipe."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.parametrize("has_labels", [False, True])
def test_logits_that_outlive_a_capture_follow_every_replay(forward, has_labels):
    ids = forward.batches[0].clone()

    def work():
        outputs = forward(ids, labels=ids if has_labels else None)
        return outputs, outputs.logits[:, -1].log_softmax(-1)

    graph, (outputs, last) = captured(work)
    for batch, stock in zip(forward.batches, forward.stock, strict=True):
        ids.copy_(batch)
        graph.replay()
        expected = stock.logits, stock.logits[:, -1].log_softmax(-1), stock.logits.logsumexp(-1)
        torch.testing.assert_close((outputs.logits + 0, last + 0, outputs.logits.logsumexp(-1)), expected, **CLOSE)
        torch.testing.assert_close(outputs.loss, stock.loss if has_labels else None, **CLOSE)
    assert ran()["swiglu"] and ran()[LOSS] == 2 * has_labels


def test_logits_from_before_a_capture_are_first_read_inside_it(forward):
    logits, graph = forward(forward.batches[0]).logits, torch.cuda.CUDAGraph()
    assert type(logits) is not torch.Tensor
    with torch.cuda.graph(graph):
        doubled = logits * 2 + 0
    torch.testing.assert_close(logits + 0, forward.stock[0].logits, **CLOSE)
    forward(forward.batches[1]).logits.sin()
    graph.replay()
    torch.testing.assert_close(doubled, 2 * forward.stock[0].logits, **CLOSE)


@pytest.mark.parametrize("read", [lambda z: z + 0, lambda z: z.clone(), lambda z: z.logsumexp(-1)])
@pytest.mark.parametrize("busy", ["side", "own"])
def test_a_first_read_on_a_side_stream(forward, busy, read):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):  # Warming up keeps an allocation or a lazy load from synchronising later.
        read(forward(forward.batches[0]).logits) + 0
    read(forward(forward.batches[0]).logits) + 0
    la.deactivate()
    la.activate()  # Otherwise the reads above would have stopped logits from being deferred.
    forward(forward.batches[0])
    torch.cuda.synchronize()
    logits = forward(forward.batches[1]).logits
    assert type(logits) is not torch.Tensor
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side if busy == "side" else None):
        torch.cuda._sleep(300_000_000)
    with torch.cuda.stream(side):
        there = read(logits) + 0
    here = read(logits) + 0
    forward(forward.batches[2])  # reuses the memory of the hidden states and of the head's copy
    torch.cuda.synchronize()
    torch.testing.assert_close([here, there], [read(forward.stock[1].logits)] * 2, **CLOSE)


def test_logits_of_one_capture_are_read_in_another_on_another_stream(forward):
    ids, second = forward.batches[0].clone(), torch.cuda.CUDAGraph()
    first, outputs = captured(lambda: forward(ids, labels=ids))
    with torch.cuda.graph(second, stream=torch.cuda.Stream()):
        doubled = outputs.logits * 2
    ids.copy_(forward.batches[1])
    first.replay()
    second.replay()
    torch.testing.assert_close(doubled + 0, forward.stock[1].logits * 2, **CLOSE)
    assert ran()[LOSS] == 2
