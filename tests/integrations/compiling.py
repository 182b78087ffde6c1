"""A training job under torch.compile, which also counts what the compiler did."""

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.integrations.loops import own_loss, train
from tests.support.models import tiny_model


def compiled_training(backend, model_type="llama", regional=False, loss_of=own_loss, batches=None, **config):
    torch.compiler.reset()
    counter, model = CompileCounterWithBackend(backend), tiny_model(model_type, use_cache=False, **config)
    for unit in model.model.layers if regional else [model]:
        unit.compile(backend=counter, fullgraph=True)
    return train(model, loss_of, batches) | {"graphs": counter.frame_count, "operations": counter.op_count}
