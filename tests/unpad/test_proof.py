"""The proof finds what would go wrong on one row, even if only on a long one, and leaves no trace."""

import random

import pytest
import torch
from torch import nn

import liger_autopatch as la
from liger_autopatch.unpadding import body as deciding
from liger_autopatch.unpadding import flat
from tests.support.compare import DEVICE
from tests.unpad.harness import assert_stocks, check, padded, reasons, skips, small, step, unpad_entries, watch

LONG = ("1" * 20, "1" * 15 + "0" * 5)  # 35 tokens: more than the proof's row, in rows shorter than that


class After(nn.Module):
    """An MLP, and then `change(self, its result)`."""

    def __init__(self, mlp, change):
        super().__init__()
        self.mlp, self.change, self.gate = mlp, change, nn.Parameter(torch.zeros(64, device=DEVICE))
        self.register_buffer("table", torch.ones(30, 64, device=DEVICE))

    def forward(self, x):
        return self.change(self, self.mlp(x))


def changed(change, model=None):
    model = model or small()
    model.model.layers[0].mlp = After(model.model.layers[0].mlp, change)
    return model


def counting(module, y):
    module.table[0] += y.detach().mean((0, 1))
    return y


def balancing(module, y):
    module.loss = y.softmax(-1).mean((0, 1)).square().sum()
    return y


def keeping(module, y):
    module.kept = {"values": [y.flatten(0, 1)]}
    return y


TRAPS = {
    "a shift behind a gate that is still zero": (lambda m, y: y + m.gate * y.roll(1, 1), "documents mix"),
    "mixing in training only": (lambda m, y: y - y.flip(1) * m.training, "documents mix"),
    "mixing of rows": (lambda m, y: y + y.flip(0), "documents mix"),
    "a late temperature": (lambda m, y: y * (1 + torch.arange(y.shape[1]).to(y)[:, None] // 30), "through arange"),
    "a capacity": (lambda m, y: y * (torch.ones_like(y).cumsum(1) <= 30), "through cumsum"),
    "a branch on the length": (lambda m, y: 2 * y if y.shape[1] > 30 else y, "more than 29 tokens"),
    "a table that is cut to length": (lambda m, y: y * m.table[: y.size(1)], "more than 30 tokens"),
    "statistics": (counting, "statistics"),
    "a balancing loss": (balancing, "a statistic of all its tokens"),
    "values kept for the script": (keeping, "on a module"),
    "stochastic depth": (lambda m, y: y * (0.9 + torch.rand(len(y), 1, 1).to(y)).floor(), "random numbers"),
    "noise": (lambda m, y: y * torch.empty_like(y).uniform_(0.9, 1.1), "random numbers"),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_keeps_the_padding(name):
    change, reason = TRAPS[name]
    model = small()
    watch(model, padded())
    step(changed(change, model), padded(LONG))
    assert not skips() and reason in reasons()


def test_code_that_treats_each_token_by_itself_passes():
    check(changed(lambda m, y: y.tanh() + m.gate * y.flip(-1)))


def test_a_module_that_is_swapped_in_later_is_proven_again():
    model = small()
    check(model)
    assert_stocks(changed(lambda m, y: y + y.cumsum(1), model), kept="documents mix")


def test_the_proof_leaves_no_trace_and_is_made_once(monkeypatch):
    model, calls, proofs, prove = (
        changed(lambda m, y: y + 0 * random.random() * torch.randn(()).item()),
        [],
        [],
        deciding.prove,
    )

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), [x.tolist() for x in model.buffers()], len(calls)

    def checked(*args):
        before = state(), la.report().as_dict()
        proofs.append(prove(*args))
        assert (state(), la.report().as_dict()) == before
        return proofs[-1]

    monkeypatch.setattr(deciding, "prove", checked)
    model.model.register_forward_hook(lambda *_: calls.append(None))
    watch(model, padded())
    for length in range(3, 7):
        step(model, padded(("1" * length + "0", "11" + "0" * (length - 1))))
    assert (skips(), len(proofs), len(calls)) == (4, 1, 6)


def test_an_error_on_a_real_row_brings_the_padding_back():
    def fussy(module, y):
        if y.shape[1] == 16:
            raise ValueError("no")
        return y

    check(changed(fussy), kept="it failed on one row")
    assert [entry.error for entry in unpad_entries()] == ["ValueError: no"]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_verification_passes(monkeypatch, model_type):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    check(small(model_type))
    (entry,) = unpad_entries()
    assert entry.verified_calls == 1 and entry.max_error < 1e-5


def test_verification_finds_what_the_proof_has_missed(monkeypatch, capsys):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    monkeypatch.setattr(deciding, "prove", lambda *_: flat.Method(flat.Positions.COLUMN, True, False))
    model = small()
    watch(model, padded())
    assert_stocks(changed(lambda m, y: y + y.cumsum(1), model), kept="verification failed")
    assert "goes on with stock code" in capsys.readouterr().err
