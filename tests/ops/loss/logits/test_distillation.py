"""Losses over a student's logits, `s`, and a teacher's, `t`, as scripts write them."""

import copy
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import liger_autopatch as la
from liger_autopatch.ops.loss import divergence_kernel as divergence
from liger_autopatch.ops.loss import launchers as losses
from liger_autopatch.ops.loss.logits.elementwise import MOST_DENSE
from tests.ops.launches import recorded_launches
from tests.ops.loss.logits.harness import LOSSES, UNLABELLED, compare, reasons, shifted_loss, small
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.configs import VOCABULARY
from tests.support.models import tiny_batch

KERNELS = f"{LOSSES},distillation"


class Pair(nn.Module):
    def __init__(self, model_type="llama", **options):
        super().__init__()
        self.student, self.teacher = small(model_type, **options), small("qwen2", hidden_size=128, **options)
        self.config, self.device, self.dtype = self.student.config, self.student.device, self.student.dtype


def of_both(loss, teacher_mode=torch.no_grad):
    def code(pair, batch):
        ids = batch["input_ids"]
        with teacher_mode():
            t = pair.teacher(ids).logits
        return loss(pair.student(ids).logits, t, ids)

    return code


def logp(z, temperature=1):
    return (z / temperature).log_softmax(-1)


def generalised_jsd(s, t, y):
    """In the way of TRL's GKD trainer."""
    s, t = logp(s[:, :-1], 0.9), logp(t[:, :-1], 0.9)
    beta = torch.tensor(0.3, dtype=s.dtype, device=s.device)
    mixture = torch.logsumexp(torch.stack([s + torch.log1p(-beta), t + torch.log(beta)]), dim=0)
    to_teacher, to_student = (F.kl_div(mixture, x, reduction="none", log_target=True) for x in (t, s))
    kept = y[:, 1:] > 50
    return (beta * to_teacher + (1 - beta) * to_student)[kept].sum() / kept.sum()


def jsd_of_probabilities(s, t, y):
    p, q = s.softmax(-1), t.softmax(-1)
    return sum(F.kl_div(((p + q) / 2).log(), x, reduction="batchmean") for x in (p, q)) / 2


def in_place(s, t, y):
    terms = logp(t) - logp(s)
    terms *= t.softmax(-1)
    return terms.mul_((y > 50)[..., None]).sum((1, 2))


def top_k(s, t, y):
    values, indices = t.topk(8)
    return -(values.softmax(-1) * logp(s).gather(-1, indices)).sum(-1)


def learnt_temperature(s, t, y):
    return F.kl_div(logp(s, 1 + s.logsumexp(-1, keepdim=True) / 9), t.softmax(-1), reduction="sum")


def kl(s, t, y):
    return F.kl_div(logp(s.float(), 2), logp(t.float(), 2), reduction="sum", log_target=True) / y.numel()


ON_THE_KERNEL = {
    "kl": kl,
    "probabilities": lambda s, t, y: 4 * F.kl_div(logp(s, 2), (t / 2).softmax(-1), reduction="batchmean"),
    "module": lambda s, t, y: nn.KLDivLoss(reduction="batchmean")(logp(s[y > 50]), t[y > 50].softmax(-1)),
    "reverse": lambda s, t, y: F.kl_div(logp(t), logp(s), reduction="none", log_target=True).sum(-1),
    "written out": lambda s, t, y: (t.softmax(-1) * (logp(t) - logp(s)) * (y > 50)[..., None]).mean(),
    "reverse written out": lambda s, t, y: (s.softmax(-1) * (logp(s) - logp(t))).sum(-1),
    "shifted apart": lambda s, t, y: -(t[:, 1:].softmax(-1) * logp(s[:, :-1])).sum(-1),
    "shorter vocabulary": lambda s, t, y: kl(s[..., :150], t[..., :150], y),
    "soft targets": lambda s, t, y: F.cross_entropy(s.flatten(0, 1), t.flatten(0, 1).softmax(-1)),
    "soft targets by position": lambda s, t, y: F.cross_entropy(s.mT, t.mT.softmax(1), reduction="none"),
    "with cross entropy": lambda s, t, y: 0.3 * shifted_loss(s, y) + 0.7 * kl(s, t, y),
    "generalised jsd": generalised_jsd,
    "jsd of probabilities": jsd_of_probabilities,
    "in place": in_place,
}
IN_CHUNKS = {
    "squared error": lambda s, t, y: (s - t).square().mean(),
    "total variation": lambda s, t, y: (s.softmax(-1) - t.softmax(-1)).abs().sum(-1),
    "clamped": lambda s, t, y: (t.softmax(-1) * (logp(t) - logp(s)).clamp(max=0.5)).sum(),
    "infinities masked": lambda s, t, y: (t.softmax(-1) * logp(s)).masked_fill(s.isinf(), 0).sum(-1),
    "smoothed and weighted": lambda s, t, y: F.cross_entropy(
        s[0], t[0].softmax(-1), torch.linspace(1, 2, VOCABULARY).to(DEVICE, s.dtype), label_smoothing=0.1
    ),
    "top k": top_k,
    "learnt temperature": learnt_temperature,
}


def path_of(code, pair=None, kernels=KERNELS):
    with recorded_launches() as launches:
        path = compare(code, pair or Pair(), kernels)
    return path, "_divergence" in launches


@pytest.mark.parametrize("name", ON_THE_KERNEL | IN_CHUNKS)
def test_neither_logits_are_built(name):
    path, launched = path_of(of_both((ON_THE_KERNEL | IN_CHUNKS)[name]))
    assert path.built == 0 and path.calls and launched == (name in ON_THE_KERNEL)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["kl", "soft targets", "generalised jsd", "squared error"])
def test_bfloat16(name, autocast):
    code = torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast)(of_both((ON_THE_KERNEL | IN_CHUNKS)[name]))
    path, launched = path_of(code, Pair(dtype=torch.float32 if autocast else torch.bfloat16))
    assert path.built == 0 and "distillation" in path.calls and launched == (name in ON_THE_KERNEL)


@pytest.mark.parametrize("name", ["kl", "reverse", "learnt temperature"])
def test_several_chunks_and_a_soft_cap(name):
    with mock.patch.object(losses, "CHUNK_BYTES", 7 * 8 * 192):
        path, _ = path_of(of_both((ON_THE_KERNEL | IN_CHUNKS)[name]), Pair("gemma2"))
    assert path.built == 0 and "distillation" in path.calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode):
    assert path_of(mode()(of_both(generalised_jsd, mode))) == (({"distillation": 1}, 0), True)


@pytest.mark.parametrize("name", ["kl", "reverse", "total variation"])
def test_teacher_in_inference_mode(name):
    assert path_of(of_both((ON_THE_KERNEL | IN_CHUNKS)[name], torch.inference_mode))[0] == ({"distillation": 1}, 0)


def test_both_models_learn():
    assert path_of(of_both(kl, torch.enable_grad)) == (({"distillation": 1}, 0), False)


@pytest.mark.parametrize("name", ["kl", "probabilities", "written out", "soft targets"])
def test_dense_teacher_that_is_overwritten_before_backward(name):
    def loss(s, t, y):
        stored = torch.randn(s.shape, dtype=torch.float32).to(DEVICE, s.dtype)
        return ON_THE_KERNEL[name](s, stored, y), stored.zero_()

    assert path_of(of_both(loss)) == (({"distillation": 1}, 0), False)


def test_top_k_from_stored_values_and_indices():
    def loss(s, t, y):
        indices = (y[..., None] + torch.arange(8, device=DEVICE) * 11) % VOCABULARY
        return -(indices.to(s.dtype).sin().softmax(-1) * logp(s).gather(-1, indices)).sum(-1)

    assert path_of(of_both(loss))[0] == ({UNLABELLED: 1}, 0)


@pytest.mark.parametrize(("count", "built"), [(MOST_DENSE, 0), (MOST_DENSE + 1, 1)])
def test_few_dense_operands_are_kept(count, built):
    def loss(s, t, y):
        return sum((torch.randn(s.shape).to(DEVICE, s.dtype) for _ in range(count - 1)), s * stored(s)).square().mean()

    def stored(like):
        return torch.rand(like.shape).to(DEVICE, like.dtype)

    assert path_of(of_both(loss))[0].built == built


def test_a_dense_student_gets_the_teachers_real_logits():
    assert path_of(of_both(lambda s, t, y: kl(s.sin(), t, y)))[0].built == 2


@pytest.mark.parametrize("name", ["reverse", "total variation"])
@pytest.mark.parametrize("is_seen", [False, True])
def test_a_frozen_teacher_that_is_updated_before_backward(name, is_seen):
    def code(pair, batch):
        teacher = copy.deepcopy(pair.teacher).requires_grad_(False)
        teacher.enable_input_require_grads()
        s, t = (model(batch["input_ids"]).logits for model in (pair.student, teacher))
        loss, weight = (ON_THE_KERNEL | IN_CHUNKS)[name](s, t.detach(), None), teacher.lm_head.weight
        (weight if is_seen else weight.data).mul_(0.5)
        return loss

    assert path_of(code)[0] == ({"distillation": 1}, 0)


def test_unless_it_is_selected_both_are_built():
    assert path_of(of_both(kl), kernels=LOSSES) == (({}, 2), False)


def test_a_later_write_to_the_teachers_logits_does_not_reach_the_loss():
    def loss(s, t, y):
        difference = s - t
        t[..., 3] = 9
        return difference.square().mean() + (s * t).mean()

    assert path_of(of_both(loss))[0].built > 0


def retained(s, t, y):
    s.retain_grad()
    kl(s, t, y).backward()
    return s.grad


def hooked_terms(s, t, y):
    terms = t.softmax(-1) * logp(s)
    terms.register_hook(torch.neg)
    return terms.sum()


def second_derivative(s, t, y):
    return torch.autograd.grad(kl(s, t, y), s, create_graph=True)[0].square().sum()


def cut_off(s, t, y):
    leaf = s.detach().requires_grad_()
    (kl(leaf, t, y) + kl(s, t, y)).backward()
    return leaf.grad


@pytest.mark.parametrize("loss", [retained, hooked_terms, second_derivative, cut_off])
def test_gradients_of_the_logits_take_the_dense_route(loss):
    assert path_of(of_both(loss))[0].built > 0


def test_verification_catches_a_wrong_kernel(monkeypatch):
    def wrong(job, sums):
        fill_sums(job, sums)
        sums.mul_(1.01)

    fill_sums = divergence.fill_sums
    monkeypatch.setenv("LIGER_VERIFY", "1")
    assert compare(of_both(kl), Pair(), KERNELS) == ({"distillation": 1}, 0)
    assert [0 < row.max_error < 1e-5 for row in la.report().symbols if row.verified_calls] == [True]
    monkeypatch.setattr(divergence, "fill_sums", wrong)
    assert compare(of_both(kl), Pair(), KERNELS).built > 0 and "verification failed" in reasons()


@pytest.mark.parametrize("name", ["generalised jsd", "in place", "learnt temperature"])
def test_nothing_waits_for_the_collector(name, no_collector):
    pair = Pair()
    activate_afresh(KERNELS)
    held = []

    def loss(s, t, y):
        held.extend(weakref.ref(z.state.source) for z in (s, t))
        return (ON_THE_KERNEL | IN_CHUNKS)[name](s, t, y).sum()

    value = of_both(loss)(pair, tiny_batch(pair))
    value.backward()
    assert math.isfinite(value.item()) and [source() for source in held] == [None, None]


def test_a_teacher_that_is_only_read_does_not_switch_off_a_student_of_its_class():
    def code(pair, batch):
        for _ in range(5):
            pair.teacher(batch["input_ids"]).logits.sin()
        return shifted_loss(pair.student(batch["input_ids"]).logits, batch["input_ids"])

    pair = Pair()
    pair.teacher = small()
    assert compare(code, pair, KERNELS) == ({UNLABELLED: 1}, 3)
