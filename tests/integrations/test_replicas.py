"""What DataParallel does, on one device: torch's own replicas, each in a thread, and their logits joined."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import liger_autopatch as la
from liger_autopatch import reporting
from tests.integrations.loops import batch, llama, train
from tests.integrations.runs import BODY, LOSS, compare, compare_active

replication = importlib.import_module("torch.nn.parallel.replicate")


@pytest.fixture(autouse=True)
def _copies_on_one_device(monkeypatch):
    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", broadcast)


def replicated_loss(model, inputs, penalty=0.1):
    def forward(replica, index):
        return replica(**{name: values.chunk(2)[index] for name, values in inputs.items()})

    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(forward, replication.replicate(model, [0, 1]), range(2)))
    logits = torch.cat([output.logits for output in outputs])
    loss = sum(output.loss for output in outputs) / 2
    return loss + penalty * logits.square().mean() if penalty else loss, SimpleNamespace(logits=logits)


def train_replicas(model):
    return train(model, replicated_loss, [batch(step, rows=4) for step in range(2)], read_logits=True)


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_replicas_in_threads_use_their_own_weights(tied):
    run = compare(lambda: train_replicas(llama(tie_word_embeddings=tied)))
    run.assert_same()
    run.assert_ran(*BODY, LOSS)
    assert sum(row["kernel_calls"] for row in run.rows(LOSS)) == 4


@pytest.mark.slow
def test_replicas_of_a_model_given_to_apply_get_its_kernels():
    def job():
        model = llama()
        la.apply(model)
        reporting.reset()
        return train_replicas(model)

    run = compare_active(job)
    run.assert_same()
    run.assert_ran(*BODY, LOSS)
