"""Runs a piece of training code on a tiny model, stock and patched, and tells which path its logits took."""

import contextlib
import copy
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

import liger_autopatch as la
from liger_autopatch.ops.loss.logits import routes, source
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls, pooled_differences
from tests.support.configs import VOCABULARY
from tests.support.models import tiny_batch, tiny_model
from tests.support.reference import precise_copy

FUSED, UNLABELLED, PLAIN = "fused_linear_cross_entropy", "fused_logprobs", "cross_entropy"
LOSSES = f"{FUSED},{UNLABELLED},{PLAIN}"


class Path(NamedTuple):
    calls: dict  # by kernel
    built: int  # times that the full logits were computed


def small(model_type="llama", **options):
    return tiny_model(model_type, **{"num_hidden_layers": 1, "tie_word_embeddings": False, **options})


@contextlib.contextmanager
def counting_builds():
    spy, stock = mock.Mock(), source.head_logits

    def head_logits(values, shape):
        spy()  # without the tensors, which it would keep alive
        return stock(values, shape)

    with mock.patch.object(source, "head_logits", head_logits), mock.patch.object(routes, "head_logits", head_logits):
        yield spy


def shifted_loss(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def results(code, model, seed):
    """What `code(model, batch)` returns, and the gradients that it leaves or that its first result gives."""
    model = copy.deepcopy(model)
    torch.manual_seed(seed)
    returned = code(model, tiny_batch(model, seed=seed))
    returned = [returned] if torch.is_tensor(returned) else list(returned)
    if returned[0].requires_grad:
        weights = torch.linspace(0.5, 1.5, returned[0].numel(), device=returned[0].device)
        returned[0].backward(weights.view(returned[0].shape).to(returned[0].dtype))
    found = {f"result {index}": value.detach() for index, value in enumerate(returned)}
    found = {name: value if value.is_floating_point() else value.float() for name, value in found.items()}
    return found | {f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}


def _float_unless_fp64_logits(tensor):
    """transformers' losses call `.float()`, which would give the reference stock's own roundings."""
    is_logits = tensor.ndim and tensor.shape[-1] >= VOCABULARY
    return tensor if is_logits and tensor.dtype == torch.float64 else tensor.to(torch.float32)


def compare(code, model=None, kernels=LOSSES, reference=None):
    """Asserts that `code` gives stock's results by the accuracy rule; returns the path of its first patched run."""
    __tracebackhide__ = True
    model, paths = small() if model is None else model, []
    wide = precise_copy(model)

    def trial(seed):
        with la.disabled():
            stock = results(code, model, seed)
            with mock.patch.object(torch.Tensor, "float", _float_unless_fp64_logits):
                precise = results(reference or code, wide, seed)
        la.deactivate()
        activate_afresh(kernels)
        with counting_builds() as builds:
            ours = results(code, model, seed)
        paths.append(Path(dict(kernel_calls(la.report())), builds.call_count))
        return ours, stock, precise

    differences = pooled_differences(map(trial, range(16)))
    assert not differences, "\n".join(f"{name}: {problem}" for name, problem in differences.items())
    return paths[0]


def of_logits(loss):
    """Code that passes no labels, and takes `loss(logits, token ids)` itself."""
    return lambda model, batch: loss(model(batch["input_ids"]).logits, batch["input_ids"])


def reasons():
    return " | ".join(entry.reason for entry in la.report().symbols if entry.reason)
