"""Log-probabilities of a head's targets, with the figures that TRL logs."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from liger_autopatch.ops.loss import launchers, log_probs
from liger_autopatch.ops.loss.launchers import Head, Logits, Term
from liger_autopatch.ops.loss.softmax_kernel import Transform
from tests.ops.accuracy import Case, check
from tests.ops.tensors import BF16, FP16, FP32, each_dtype, integers, normal
from tests.support.compare import DEVICE
from tests.support.unvalidated import unvalidated

ROWS, HIDDEN = 33, 24
PLAIN = Transform()


def described(hidden, weight, bias=None, transform=PLAIN):
    return Logits(Head(bias, (Term(hidden, weight),)), transform)


def run(target, **tensors):
    logits = described(**tensors)
    return log_probs.run(logits, logits.operands, target)


def case(dtype, transform=PLAIN, vocabulary=211):
    def inputs():
        head = {"weight": normal(vocabulary, HIDDEN, dtype=dtype) / 2, "bias": normal(vocabulary, dtype=dtype)}
        return head | {"hidden": normal(ROWS, HIDDEN, dtype=dtype), "target": integers(vocabulary, ROWS)}

    def stock(hidden, weight, bias, target):
        z = F.linear(hidden, weight, bias).float() * transform.scale
        z = z if transform.cap is None else z.tanh() * transform.cap
        log_p = z.log_softmax(-1)
        return log_p.gather(-1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1), z.detach().mean(-1)

    return Case(
        inputs,
        lambda target, **tensors: run(target, transform=transform, **tensors)[:3],
        stock,
        lambda target, **tensors: log_probs.reference(described(transform=transform, **tensors), target)[:3],
        forward=["_softmax_rows"],
        backward=["_softmax_rows"],
    )


@each_dtype
@pytest.mark.parametrize("transform", [PLAIN, Transform(0.7), Transform(1 / 4, 5.0)], ids=str)
@pytest.mark.parametrize("unused", [(), (0,), (1,)], ids=["both", "entropy", "log-probabilities"])
def test_a_trained_head(dtype, transform, unused):
    check(case(dtype, transform), unused=unused)


@each_dtype
@pytest.mark.parametrize("vocabulary", [211, 20001])
def test_a_frozen_head_computes_no_logits_in_backward(dtype, vocabulary, monkeypatch, launches):
    monkeypatch.setattr(launchers, "CHUNK_BYTES", 4 * 10 * vocabulary * dtype.itemsize)
    frozen = case(dtype, vocabulary=vocabulary).freezing("weight", "bias")
    check(frozen)
    check(frozen.but(backward=()), unused=(1,))
    found = frozen.ours(**frozen.leaves(frozen.inputs()))[0]
    launches.clear()
    found.sum().backward()
    assert ("_softmax_rows" in launches) == (dtype == FP16)


def test_no_gradient_is_formed_under_no_grad(monkeypatch):
    monkeypatch.setattr(launchers, "add_gradients", None)
    frozen = case(FP32).freezing("weight", "bias")
    with torch.no_grad():
        assert not frozen.ours(**frozen.leaves(frozen.inputs()))[0].requires_grad


def test_of_equal_logits_only_the_first_is_on_top():
    z = torch.zeros(20001, 4, device=DEVICE)
    z[[5, 17000]] = 1.0
    target = torch.tensor([5, 17000, 0, 20000], device=DEVICE)
    assert run(target, hidden=torch.eye(4, device=DEVICE), weight=z).is_top.tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_confident_row_keeps_its_relative_precision(is_frozen):
    weight, target = normal(211, 4, dtype=FP32), torch.arange(4, device=DEVICE)
    weight[:4] += torch.tensor([10.0, 20.0, 30.0, 40.0], device=DEVICE).diag()

    def results(function, dtype):
        hidden = torch.eye(4, dtype=dtype, device=DEVICE).requires_grad_()
        found = function(hidden, weight.to(dtype).clone().requires_grad_(not is_frozen))[0]
        return found.double(), torch.autograd.grad(found.sum(), hidden)[0].diag().double()

    ours = results(lambda hidden, weight: run(target, hidden=hidden, weight=weight), FP32)
    exact = results(lambda *operands: log_probs.reference(described(*operands), target), torch.float64)
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=0)


@pytest.fixture
def narrow_bands(monkeypatch):
    monkeypatch.setattr(log_probs, "BAND", 64)


@pytest.mark.parametrize("dtypes", [(BF16, FP32), (FP32, BF16)], ids=str)
@pytest.mark.parametrize("transform", [Transform(0.7), Transform(1 / 4, 5.0)], ids=str)
@pytest.mark.parametrize("unused", [(), (0,), (1,)], ids=["both", "entropy", "log-probabilities"])
@pytest.mark.parametrize("vocabulary", [50, 211])
def test_a_frozen_weight_of_another_dtype(narrow_bands, dtypes, transform, unused, vocabulary):
    whole = case(dtypes[0], transform, vocabulary)

    def casting(function):
        return lambda hidden, weight, target: function(
            hidden=hidden, weight=weight.to(hidden), bias=None, target=target
        )

    def inputs():
        weight = normal(vocabulary, HIDDEN, dtype=dtypes[1]) / 2
        return {"hidden": normal(ROWS, HIDDEN, dtype=dtypes[0]), "weight": weight, "target": integers(vocabulary, ROWS)}

    cast = whole.but(inputs=inputs, stock=casting(whole.stock), reference=casting(whole.reference)).freezing("weight")
    check(cast.but(backward=()) if unused == (1,) else cast, unused=unused)


def test_a_cast_weight_is_never_copied_whole_or_kept(narrow_bands, monkeypatch):
    hidden, weight = normal(ROWS, HIDDEN, dtype=BF16).requires_grad_(), normal(211, HIDDEN, dtype=FP32)
    casts, chunks = [], launchers.chunks

    def watching(head, *args):
        assert not any(cast() is not None for cast in casts) and len(head.terms[0].weight) <= 64
        casts.append(weakref.ref(head.terms[0].weight))
        return chunks(head, *args)

    monkeypatch.setattr(launchers, "chunks", watching)
    found = run(integers(211, ROWS), hidden=hidden, weight=weight)
    assert [cast() for cast in casts] == [None] * 4
    found.log_probs.sum().backward()
    assert len(casts) == 4


def test_bands_keep_ties_and_a_confident_rows_precision(narrow_bands):
    weight, target = normal(211, 6, dtype=BF16), torch.tensor([0, 70, 140, 210, 5, 200], device=DEVICE)
    weight[target[:4], range(4)] = torch.tensor([10.0, 20.0, 30.0, 40.0]).to(weight)
    weight[[5, 200], 4:] = 9.0

    def results(function, dtype):
        hidden = torch.eye(6, dtype=dtype, device=DEVICE).requires_grad_()
        found = function(hidden)
        return [x.double() for x in (found[0], found[3], torch.autograd.grad(found[0].sum(), hidden)[0].diag()[:4])]

    ours = results(lambda hidden: run(target, hidden=hidden, weight=weight), FP32)
    exact = results(lambda hidden: log_probs.reference(described(hidden, weight.double()), target), torch.float64)
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=0)
    assert ours[1].tolist() == [1, 1, 1, 1, 1, 0]


def test_the_first_use_check_covers_the_bands(narrow_bands, tmp_path):
    hidden, weight = normal(ROWS, HIDDEN, dtype=BF16).requires_grad_(), normal(192, HIDDEN, dtype=FP32)
    with unvalidated(tmp_path) as checks:
        run(integers(192, ROWS), hidden=hidden, weight=weight).log_probs.sum().backward()
    assert checks.faults and not any(fault for _, fault in checks.faults)
    assert {variant[3] for variant in checks.used} <= {variant[3] for variant in checks.checked}
