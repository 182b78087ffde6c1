"""Whatever is done with a deferred mask gives what stock's would."""

import copy
import io
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F

from liger_autopatch.batch.mask import DeferredMask, recipe_of
from tests.ops.attention.pattern.harness import LENGTH, build, inside_a_model, ours_and_stock, padding
from tests.support.compare import DEVICE


def saved_and_loaded(mask):
    torch.save(mask, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def attended(mask):
    x = torch.linspace(-1, 1, 2 * LENGTH * 8, device=DEVICE).view(2, 1, LENGTH, 8)
    x.requires_grad_(mask.requires_grad)  # or a GPU keeps no logsumexp for the gradient of the mask
    return F.scaled_dot_product_attention(x, x, x, mask)


READS = {
    "facts": lambda m: (m.shape, m.stride(), m.dtype, m.device, m.requires_grad, m.is_contiguous(), len(m)),
    "arithmetic": lambda m: (m == 0).sum(-1) * 2,
    "index": lambda m: m[1, 0, -1],
    "slice": lambda m: m[:, :, 2:, :5],
    "views": lambda m: m.squeeze(1).transpose(1, 2).expand(3, -1, -1, -1),
    "cat": lambda m: torch.cat([m, m], -1),
    "cast": lambda m: m.to(torch.int8) if m.dtype == torch.bool else m.bool().to(torch.int8),
    "repr": repr,
    "format": lambda m: f"{m} {m[0, 0, 0, 0]}",
    "list": lambda m: m.tolist(),
    "numpy": lambda m: numpy.asarray(m.cpu()).tobytes() + m.cpu().numpy().tobytes(),
    "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    "save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "dlpack": torch.from_dlpack,
    "copied into": lambda m: torch.empty(m.shape, dtype=m.dtype).copy_(m),
    "like": torch.zeros_like,
    "sdpa": attended,
}
EDITS = {
    "assignment": lambda m: m.__setitem__((0, 0, 3), 1),
    "in place": lambda m: m.zero_(),
    "through a view": lambda m: m[1].fill_(1),
    "through a whole slice": lambda m: m[:, :, :, :LENGTH].fill_(1),
    "through an alias": lambda m: m.detach().fill_(1),
    "through data": lambda m: m.data[0].fill_(1),
    "new data": lambda m: setattr(m, "data", torch.ones(2, 1, 3, 3, dtype=m.dtype, device=DEVICE)),
    "out": lambda m: torch.ones(m.shape, dtype=m.dtype, device=DEVICE, out=m),
    "shape": lambda m: m.squeeze_(1),
}


@pytest.mark.parametrize("kind", ["sdpa", "eager"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_gives_stocks_result(kind, mode):
    for name, read in READS.items():
        with mode():
            ours, stock = ours_and_stock(None, padding("left"), kind)
            assert type(ours) is DeferredMask
            ours, stock = read(ours), read(stock)
        assert type(ours) is type(stock), name
        assert torch.equal(ours, stock) and ours.dtype == stock.dtype if torch.is_tensor(stock) else ours == stock, name


@pytest.mark.parametrize("kind", ["sdpa", "eager"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edit_holds_and_ends_the_use_of_the_structure(kind, mode):
    for name, edit in EDITS.items():
        with mode():
            ours, stock = ours_and_stock(None, padding("left"), kind)
            edit(ours), edit(stock)
            assert recipe_of(ours) is None, name
            assert ours.shape == stock.shape and torch.equal(ours, stock), name


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_wrappers_do_to_a_layers_arguments_builds_nothing(mode):
    moves = (
        lambda m: m.detach(), lambda m: m.to(DEVICE), lambda m: m.to(DEVICE, copy=True), lambda m: m.cpu(),
        lambda m: m.clone(), lambda m: m.view_as(m), lambda m: m.contiguous(), lambda m: m.bfloat16(),
        lambda m: m[:, :, :, :LENGTH],
    )  # fmt: skip
    for move in moves:
        with mode():
            ours, stock = ours_and_stock(None, padding("left"), "eager")
            moved = move(ours)
            assert recipe_of(moved) is not None and ours.state.value is None and moved.state.value is None
            assert moved.device == move(stock).device and torch.equal(moved, move(stock))


def test_an_additive_mask_as_bool_is_not_taken_for_the_keys_that_are_seen():
    ours, stock = (mask.bool() for mask in ours_and_stock(None, padding("left"), "eager"))
    assert ours.state.value is None and recipe_of(ours) is None and torch.equal(ours, stock)


def test_a_copy_is_edited_alone():
    ours, stock = ours_and_stock(None, padding("left"))
    torch.zeros_like(stock).copy_(ours).logical_not_()
    ours.clone().zero_()
    assert recipe_of(ours) is not None and torch.equal(ours, stock)


def test_rows_that_are_alike_share_their_memory():
    ours, stock = ours_and_stock()
    assert ours.stride(0) == stock.stride(0) == 0 and ours.expose().stride(0) == 0 and torch.equal(ours, stock)


def test_a_later_change_to_the_padding_mask_does_not_reach_it():
    padded = padding("left").bool()
    with inside_a_model():
        ours = build(None, padded)
    stock = build(None, padded)
    padded.fill_(True)
    assert torch.equal(ours, stock)


def test_it_can_be_given_a_gradient():
    gradients = []
    for mask in ours_and_stock(None, padding("right"), "eager"):
        attended(mask.requires_grad_()).square().sum().backward()
        assert recipe_of(mask) is None
        gradients.append(mask.grad)
    assert torch.equal(*gradients)
