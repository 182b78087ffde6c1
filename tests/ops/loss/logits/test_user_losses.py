"""Losses that a script takes of `outputs.logits`, having passed no labels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.trainer_pt_utils import LabelSmoother

import liger_autopatch as la
from liger_autopatch.ops.loss.head.patience import FIRST_REST, PATIENCE
from liger_autopatch.ops.loss.logits.tensor import DeferredLogits
from tests.ops.loss.logits.harness import UNLABELLED, compare, of_logits, shifted_loss, small
from tests.support.compare import DEVICE, kernel_calls
from tests.support.models import tiny_batch


def pick(z, y):
    return z.gather(-1, y[..., None])[..., 0]


def by_class(z):
    return torch.linspace(0.5, 2, z.shape[-1], dtype=z.dtype, device=z.device)


def dpo(z, y):
    chosen, rejected = pick(z[:, :-1].log_softmax(-1), y[:, 1:]).sum(-1)
    return -F.logsigmoid(0.1 * (chosen - rejected))


def orpo(z, y):
    chosen, rejected = pick(z.log_softmax(-1), y).mean(-1)
    odds = (chosen - rejected) - (torch.log1p(-chosen.exp()) - torch.log1p(-rejected.exp()))
    return shifted_loss(z[:1], y[:1]) - F.logsigmoid(odds)


def kto(z, y):
    return 1 - torch.sigmoid(0.1 * (pick(z[[1]].log_softmax(-1), y[[1]]).sum(-1) + 60))


def grpo(z, y):
    z = z[:, :-1][:, -6:]
    z.div_(0.7)
    logp = pick(z, y[:, -6:]) - torch.stack([row.logsumexp(-1) for row in z])
    return (logp - logp.detach()).exp() * logp.detach()


def divided_in_place(z, y):
    z /= 0.7
    return shifted_loss(z, y)


def written_out(z, y):
    logp = z - z.logsumexp(-1, keepdim=True)
    return pick(logp[:, :-1], y[:, 1:]) - (logp.exp() * logp).sum(-1)[:, 1:]


def stabilised(z, y):
    z = z - z.max(-1, keepdim=True).values
    return pick(z, y) - z.exp().sum(-1).log()


def entropy(z, y):
    logp = z.log_softmax(-1)
    return -(logp.exp() * logp).sum(-1)


FUSED = {
    "shifted": lambda z, y: nn.CrossEntropyLoss()(z[:, :-1].contiguous().view(-1, 160), y[:, 1:].reshape(-1)),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "token weights": lambda z, y: (shifted_loss(z, y, reduction="none") * y[:, 1:].flatten()).mean(),
    "sum": lambda z, y: shifted_loss(z, y.clamp(min=50), reduction="sum", ignore_index=50),
    "smoothing": lambda z, y: shifted_loss(z, y, label_smoothing=0.1),
    "class weights": lambda z, y: shifted_loss(z, y, weight=by_class(z)),
    "masked rows": lambda z, y: F.cross_entropy(z[y > 50], y[y > 50]),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "Trainer's smoothing": lambda z, y: LabelSmoother()({"logits": z}, y.where(y > 50, -100), shift_labels=True),
    "dpo": dpo,
    "orpo": orpo,
    "kto": kto,
    "grpo": grpo,
    "temperature": lambda z, y: pick((z / 0.7).log_softmax(-1), y),
    "divided in place": divided_in_place,
    "take_along_dim": lambda z, y: z.log_softmax(-1).take_along_dim(y[..., None], -1),
    "log-softmax written out": written_out,
    "stabilised": stabilised,
    "entropy": entropy,
    "entropy from logsumexp": lambda z, y: z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1),
    "z-loss": lambda z, y: shifted_loss(z, y) + 0.1 * z.logsumexp(-1).square().mean() + z.new_zeros(()),
    "accuracy": lambda z, y: (shifted_loss(z, y), z.argmax(-1), z.detach().topk(3).indices, z.detach().amax(-1)),
    "confidence": lambda z, y: z.softmax(-1).max(dim=-1),
}
DENSE = {
    "probabilities as targets": lambda z, y: F.cross_entropy(z[0], z[1].detach().softmax(-1)),
    "distillation": lambda z, y: F.kl_div(z[0].log_softmax(-1), z[1].softmax(-1), reduction="batchmean"),
    "smoothed class weights": lambda z, y: shifted_loss(z, y, weight=by_class(z), label_smoothing=0.1),
    "checkpointed": lambda z, y: checkpoint(lambda z: z.logsumexp(-1), z, use_reentrant=False) + z[..., 0],
}


@pytest.mark.parametrize("name", FUSED)
def test_loss_never_builds_the_logits(name):
    path = compare(of_logits(FUSED[name]))
    assert path.built == 0 and set(path.calls) == {UNLABELLED}


@pytest.mark.parametrize("name", DENSE)
def test_other_losses_build_them_once(name):
    assert compare(of_logits(DENSE[name])) == ({}, 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["shifted", "transposed", "grpo", "log-softmax written out", "accuracy"])
def test_evaluation_keeps_the_saving(name, mode):
    path = compare(mode()(of_logits(FUSED[name])))
    assert path.built == 0 and set(path.calls) == {UNLABELLED}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["transposed", "Trainer's smoothing", "grpo", "entropy", "z-loss"])
def test_bfloat16(name, autocast):
    code = torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast)(of_logits(FUSED[name]))
    path = compare(code, small(dtype=torch.float32 if autocast else torch.bfloat16))
    assert path.built == 0 and set(path.calls) == {UNLABELLED}


def test_logits_that_are_only_ever_read_stop_being_deferred_for_a_while(patched):
    model = small()
    ids = tiny_batch(model)["input_ids"]

    def is_deferred(use):
        logits = model(ids).logits
        use(logits)
        return type(logits) is DeferredLogits

    la.activate(UNLABELLED)
    read = [is_deferred(torch.sin) for _ in range(PATIENCE + FIRST_REST + 2)]
    assert read == [True] * PATIENCE + [False] * FIRST_REST + [True, False]
    reduced = [is_deferred(torch.sum) for _ in range(2 * FIRST_REST + 1)]
    assert reduced == [False] * (2 * FIRST_REST - 1) + [True] * 2


def test_generate_gives_stocks_tokens_from_real_logits(patched):
    model = small().eval()
    ids = tiny_batch(model)["input_ids"]
    la.activate(UNLABELLED)
    with la.disabled():
        stock = model.generate(ids, max_new_tokens=3, do_sample=False)
    assert torch.equal(model.generate(ids, max_new_tokens=3, do_sample=False), stock)
    assert not kernel_calls(la.report())
