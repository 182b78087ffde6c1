"""A layer whose result could depend on bucket padding is replayed only at its batch's own length."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

import liger_autopatch as la
from tests.graphs.harness import assert_close, gradients, reasons, replays
from tests.habits.harness import noise_like
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE

WIDTH = 16
APART = {
    "a gate": lambda x: x * x.sigmoid(),
    "a softmax of each token": lambda x: x.softmax(-1),
    "a norm with no epsilon": lambda x: x / x.square().sum(-1, keepdim=True).sqrt(),
    "heads": lambda x: x.view(*x.shape[:2], 2, -1).transpose(1, 2).tanh().transpose(1, 2).flatten(2),
    "folded rows": lambda x: x.reshape(-1, WIDTH).cumsum(1).view(x.shape),
    "folded heads": lambda x: x.reshape(-1, 4).softmax(-1).view(x.shape),
    "a split at the row's end": lambda x: torch.tensor_split(x, [x.shape[1]], 1)[0].tanh(),
    "halves": lambda x: torch.cat([-x[..., 8:], x[..., :8]], -1),
    "dropout": lambda x: F.dropout(x, 0.3),
}
# The check of a first replay would not notice those with a small effect.
MIXING = {
    "a mean of the tokens": lambda x: x + 1e-3 * x.mean(1, keepdim=True),
    "a softmax of the tokens": lambda x: x.softmax(1),
    "the length": lambda x: x + 1e-2 / x.shape[1],
    "the last token": lambda x: x * x[:, -1:],
    "a flip": lambda x: x.flip(1),
    "a roll": lambda x: x.roll(1, 1),
    "a reshape that scrambles": lambda x: x.view(x.shape[0], WIDTH, -1).transpose(1, 2),
    "a sum over folded rows": lambda x: x.reshape(-1, WIDTH).cumsum(0).view(x.shape),
    "folded heads twice over": lambda x: torch.cat([x.reshape(-1, 4)] * 2).view(*x.shape[:2], -1)[..., :WIDTH],
    "attention by hand": lambda x: (x @ x.transpose(1, 2)).softmax(-1) @ x,
    "attention without a mask": lambda x: F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None])[:, 0],
    "dropout of something else than tokens": lambda x: x * F.dropout(x.new_ones(WIDTH), 0.3),
    "a branch on the length": lambda x: x if x.shape[1] < 12 else x * 1.001,
}


class Layer(GradientCheckpointingLayer):
    def __init__(self, mix):
        super().__init__()
        self.norm, self.up, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), mix

    def forward(self, hidden, scale=1, num_items_in_batch=None):
        hidden = hidden + self.mix(self.up(self.norm(hidden))) * scale
        return hidden if num_items_in_batch is None else hidden / num_items_in_batch


def compare(layer, calls):
    """`calls` are a length and keywords each. Returns the number of replays."""
    activate_afresh("none")
    found = []
    for kernels in ("none", "replay"):
        la.apply(layer.to(DEVICE), kernels)
        torch.manual_seed(0)
        found.append([])
        for length, keywords in calls:
            layer.zero_grad()
            x = torch.randn(2, length, WIDTH, device=DEVICE, requires_grad=True)
            y = layer(x, **keywords)
            y.backward(noise_like(y))
            found[-1].append((y.detach(), x.grad, gradients(layer)))
    assert_close(found[1], found[0], 1e-5)
    return replays()


@pytest.mark.parametrize("name", APART)
def test_lengths_share_a_graph(name):
    assert compare(Layer(APART[name]), [(length, {}) for length in (3, 4, 16, 6, 9)]) == 3, reasons()


@pytest.mark.parametrize("name", MIXING)
def test_only_a_length_that_recurs_is_replayed(name):
    replayed = compare(Layer(MIXING[name]), [(length, {}) for length in (3, 4, 6, 9, 10, 9, 9)])
    assert replayed == 2, reasons()


@pytest.mark.parametrize("keyword", ["scale", "num_items_in_batch"])
def test_a_number_that_the_layer_computes_with_is_part_of_the_key(keyword):
    assert compare(Layer(torch.tanh), [(6, {keyword: number}) for number in (2, 2, 2, 2, 3, 4, 2)]) == 3, reasons()


class Counting(Layer):
    def forward(self, hidden):
        return super().forward(hidden), hidden.shape[1]


def test_a_size_that_the_layer_returns_is_the_batchs():
    activate_afresh("none")
    la.apply(layer := Counting(torch.tanh).to(DEVICE), "replay")
    lengths = [16, 16, 16, 5]
    assert [layer(torch.randn(2, length, WIDTH, device=DEVICE))[1] for length in lengths] == lengths
    assert "besides tensors" in reasons()


@pytest.mark.gpu
def test_a_layer_that_copies_from_the_cpu_is_never_captured():
    assert compare(Layer(lambda x: x * torch.tensor([2.0], device=x.device)), [(6, {})] * 4) == 0
    assert "copies a value" in reasons()
