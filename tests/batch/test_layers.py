"""A layer runs on one row only if its plan shows that to be the same computation."""

import pytest
import torch
from torch import nn

from liger_autopatch.batch.unpadding import flat
from tests.batch.harness import (
    BACKWARD,
    KEPT,
    KERNELS,
    MODES,
    assert_stocks,
    check,
    check_both,
    expecting,
    padded,
    reasons,
    small,
    step,
    trainers_loss,
    unpad_entries,
)
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE

pytestmark = pytest.mark.usefixtures("quick_attention")
LONG = ("1" * 20, "1" * 15 + "0" * 5)  # 35 tokens, in rows shorter than 30


class After(nn.Module):
    """Runs an MLP, and then `change(self, result)`."""

    def __init__(self, mlp, change):
        super().__init__()
        self.mlp, self.change, self.gate = mlp, change, nn.Parameter(torch.zeros(64, device=DEVICE))
        self.register_buffer("table", torch.ones(30, 64, device=DEVICE))

    def forward(self, x):
        return self.change(self, self.mlp(x))


def changed(change, model=None, at=0):
    model = model or small()
    model.model.layers[at].mlp = After(model.model.layers[at].mlp, change)
    return model


def counting(module, y):
    module.table[0] += y.detach().mean((0, 1))
    return y


def keeping(module, y):
    module.kept = y.detach()
    return y


TRAPS = {
    "a shift behind a gate that is still zero": lambda m, y: y + m.gate * y.roll(1, 1),
    "mixing in training only": lambda m, y: y - y.flip(1) * m.training,
    "a flip of the rows": lambda m, y: y + y.flip(0),
    "a mean of the rows": lambda m, y: y + y.mean(0),
    "a sum along the rows": lambda m, y: y.cumsum(0),
    "the first row": lambda m, y: y + y[0],
    "rows dealt out again": lambda m, y: torch.stack([y, -y]).view(len(y), 2, -1, 64)[:, 0],
    "a late temperature": lambda m, y: y * (1 + torch.arange(y.shape[1]).to(y)[:, None] // 30),
    "a capacity": lambda m, y: y * (torch.ones_like(y).cumsum(1) <= 30),
    "a branch on the length": lambda m, y: 2 * y if y.shape[1] > 30 else y,
    "a branch on the rows": lambda m, y: 2 * y if len(y) == 1 else y,
    "a table that is cut to length": lambda m, y: y * m.table[: y.size(1)],
    "statistics": counting,
    "values kept for the script": keeping,
    "stochastic depth": lambda m, y: y * (0.9 + torch.rand(len(y), 1, 1).to(y)).floor(),
    "noise": lambda m, y: y * torch.empty_like(y).uniform_(0.9, 1.1),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_keeps_the_padding(name):
    model = changed(TRAPS[name])
    activate_afresh(KERNELS)
    for script in MODES.values():
        with expecting(KEPT):
            step(model, padded(LONG), script)
    assert "LlamaDecoderLayer" in reasons()


def test_code_that_treats_each_token_by_itself_passes():
    check_both(changed(lambda m, y: y.tanh() + m.gate * y.softmax(-1)))


def test_a_later_layer_that_starts_to_mix_gets_its_padding_back():
    model = small(num_hidden_layers=2)
    check_both(model)
    assert_stocks(changed(lambda m, y: y + y.mean(1, keepdim=True), model, 1), script=trainers_loss, mode=KEPT)


def test_a_later_layer_that_branches_on_the_length_runs_in_full_between_flat_ones():
    check_both(changed(TRAPS["a branch on the length"], small(num_hidden_layers=3), 1), LONG, reason="another path")


@pytest.mark.parametrize("script", MODES.values())
def test_a_hook_inside_a_layer_sees_stocks_values(script):
    def hooked(model, batch):
        seen = []
        with model.model.layers[1].mlp.register_forward_hook(lambda _, args, result: seen.append(result)):
            return script(model, batch) | {"seen": torch.cat(seen)}

    model = small(num_hidden_layers=2)
    check_both(model)
    assert_stocks(model, script=hooked, mode=BACKWARD, reason="has a hook")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_verification_passes(monkeypatch, model_type, mode):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    check(small(model_type), script=MODES[mode], mode=mode)
    (entry,) = unpad_entries()
    assert entry.verified_calls == 1 and entry.max_error < 1e-5


@pytest.mark.parametrize("script", MODES.values())
def test_verification_finds_what_the_proof_has_missed(monkeypatch, capsys, script):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    monkeypatch.setattr(flat, "_require_rows_apart", lambda *_: None)
    check(changed(TRAPS["a sum along the rows"]), script=script, mode=KEPT, reason="verification failed")
    assert "goes on with stock code" in capsys.readouterr().err
