"""The structure that is learnt from a mask's function is that mask, or there is none."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils as mu

from liger_autopatch.batch import structure
from liger_autopatch.batch.mask import DeferredMask, recipe_of
from liger_autopatch.batch.padding import Padding
from liger_autopatch.ops.attention.mask_pattern import CURRENT_PADDING
from tests.ops.attention.pattern.harness import (
    LENGTH,
    PACKED,
    PADDINGS,
    build,
    inside_a_model,
    ours_and_stock,
    own,
    padding,
    reasons,
)
from tests.support.compare import DEVICE
from tests.support.models import tiny_model


def on_device(rows):
    return torch.tensor(rows, device=DEVICE)


def packed(function):
    ids = mu.find_packed_sequence_indices(on_device(PACKED))
    if hasattr(mu, "remap_positions_for_packed_sequence"):
        function = mu.remap_positions_for_packed_sequence(function, on_device(PACKED))
    return mu.and_masks(function, mu.packed_sequence_mask_function(ids))


def with_blocks(function, rows=((-1, -1, 0, 0, 0, -1, 1, 1, 2, 2, 2, -1), (0, 0, 0, 0, 0, 0, -1, -1, -1, -1, -1, -1))):
    return mu.or_masks(function, own("blockwise_overlay")(on_device(rows)))


FUNCTIONS = {
    "causal": lambda: mu.causal_mask_function,
    "bidirectional": lambda: own("bidirectional_mask_function"),
    "window": lambda: mu.sliding_window_causal_mask_function(4),
    "two-sided window": lambda: own("sliding_window_bidirectional_mask_function")(3),
    "chunks": lambda: mu.chunked_causal_mask_function(5, on_device([3, 0])),
    "packed": lambda: packed(mu.causal_mask_function),
    "packed window": lambda: packed(mu.sliding_window_causal_mask_function(3)),
    "packed chunks": lambda: packed(mu.chunked_causal_mask_function(3, on_device([0, 0]))),
    "blocks": lambda: with_blocks(mu.causal_mask_function),
    "blocks and a window": lambda: with_blocks(mu.sliding_window_causal_mask_function(2)),
}


def band_as_mask(band, batch):
    token = torch.arange(batch * LENGTH, device=DEVICE)
    document = torch.searchsorted(band.documents.starts[1:], token, right=True).view(batch, LENGTH)
    ahead = token[:LENGTH] - token[:LENGTH, None]
    before, after = (LENGTH if limit is None else limit for limit in (band.before, band.after))
    assert band.documents.starts.diff().max() <= band.documents.longest
    assert band.documents.starts[-1] == len(token) and band.documents.starts.dtype == torch.int32
    return ((document[:, :, None] == document[:, None]) & (ahead >= -before) & (ahead <= after))[:, None]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_usual_masks_are_learnt_without_evaluating_them(name, monkeypatch):
    monkeypatch.delattr(structure._Learning, "scan")
    for padded in [None, *(name for name in PADDINGS if name != "middle")]:
        ours, stock = ours_and_stock(FUNCTIONS[name](), padded and padding(padded))
        learnt = recipe_of(ours).structure
        assert torch.equal(ours, stock), padded
        assert learnt.has_empty_rows == (not stock.any(-1).all())
        assert (learnt.ranges.band is not None) == (padded in (None, "none") and "blocks" not in name)
        if learnt.ranges.band is not None:
            assert torch.equal(band_as_mask(learnt.ranges.band, 2), stock)


@settings(max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_combination_of_terms_gives_stocks_mask(data):
    def table(values):
        rows = data.draw(st.lists(st.lists(values, min_size=LENGTH, max_size=LENGTH), min_size=2, max_size=2))
        return on_device(rows).sort().values if data.draw(st.booleans()) else on_device(rows)

    def function(depth):
        makers = [
            lambda: mu.causal_mask_function,
            lambda: mu.sliding_window_overlay(data.draw(st.integers(0, 14))),
            lambda: mu.chunked_overlay(data.draw(st.integers(1, 6)), on_device([data.draw(st.integers(0, 4)), 0])),
            lambda: mu.packed_sequence_mask_function(table(st.integers(0, 2))),
            lambda: lambda b, h, q, k: k < 3,
        ]
        if hasattr(mu, "blockwise_overlay"):
            makers.append(lambda: mu.blockwise_overlay(table(st.integers(-1, 1))))
        if depth:
            makers += [lambda: mu.and_masks(function(depth - 1), function(depth - 1))] * 4
            makers += [lambda: mu.or_masks(function(depth - 1), function(depth - 1))] * 2
            makers += [lambda: packed(function(depth - 1))]
        return makers[data.draw(st.integers(0, len(makers) - 1))]()

    q_offset, kv_offset = data.draw(st.sampled_from([(0, 0), (0, 0), (5, 0), (5, 2)]))
    sizes = {"queries": LENGTH - q_offset, "q_offset": q_offset, "keys": LENGTH - kv_offset, "kv_offset": kv_offset}
    padded = data.draw(st.sampled_from([None, *PADDINGS]))
    ours, stock = ours_and_stock(function(2), padded and padding(padded), **sizes)
    assert torch.equal(ours, stock)
    if (recipe := recipe_of(ours)) is not None:
        assert recipe.structure.has_empty_rows or stock.any(-1).all()
        band = recipe.structure.ranges.band
        assert band is None or torch.equal(band_as_mask(band, 2), stock)


@pytest.mark.parametrize("kind", ["sdpa", "eager"])
def test_an_overlay_of_the_models_own_is_evaluated_a_few_queries_at_a_time(kind, monkeypatch):
    monkeypatch.setattr(structure, "_SCANNED_AT_ONCE", 5 * 2 * LENGTH)
    prefix = on_device([4, 7])
    function = mu.or_masks(mu.causal_mask_function, lambda b, h, q, k: k < prefix[b])
    ours, stock = ours_and_stock(function, padding("left"), kind, use_vmap=True)
    assert type(ours) is DeferredMask and torch.equal(ours, stock)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (mu.causal_mask_function, padding("middle")),
        lambda: (mu.or_masks(mu.sliding_window_causal_mask_function(2), lambda b, h, q, k: k == 0),),
        lambda: (with_blocks(mu.causal_mask_function, [[0, 0, -1, -1, 0, 0, -1, -1, -1, -1, -1, -1]] * 2),),
    ],
)
def test_a_mask_with_holes_is_stocks_own(arguments):
    ours, stock = ours_and_stock(*arguments())
    assert type(ours) is torch.Tensor and torch.equal(ours, stock)
    assert "holes" in reasons()


def test_no_mask_is_made_where_stock_makes_none():
    assert ours_and_stock(padded=padding("none"), allow_is_causal_skip=True) == (None, None)


def test_outside_a_model_masks_are_stocks():
    assert type(build(padded=padding("right"))) is torch.Tensor


def test_terms_that_have_changed_their_meaning_are_not_trusted(monkeypatch):
    made = {}
    exec("def sliding_window_overlay(size):\n    return lambda b, h, q, k: k >= q - size", vars(mu), made)
    monkeypatch.setattr(mu, "sliding_window_overlay", made["sliding_window_overlay"])
    ours, stock = ours_and_stock(mu.sliding_window_causal_mask_function(4))
    assert type(ours) is torch.Tensor and torch.equal(ours, stock)
    assert "differ" in reasons()


class Watching(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if type(x) is torch.Tensor)])
        return result


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_65536_packed_tokens_need_memory_in_proportion(backend, monkeypatch):
    tokens, config = 2**16, tiny_model("mistral", sliding_window=512, attn_implementation=backend).config
    positions = torch.arange(tokens, device=DEVICE)[None] % 1000
    named = {"cache_position": positions[0] * 0 + torch.arange(tokens, device=DEVICE)}
    named = named if "cache_position" in mu.create_causal_mask.__code__.co_varnames else {}
    monkeypatch.setattr("liger_autopatch.core.runtime._interference", lambda: None)
    embeddings = torch.zeros(1, tokens, 1, device=DEVICE)
    with inside_a_model(), Watching() as watching:
        mask = mu.create_sliding_window_causal_mask(
            config, embeddings, None, past_key_values=None, position_ids=positions, **named
        )
    band = recipe_of(mask).structure.ranges.band
    assert mask.shape == (1, 1, tokens, tokens) and watching.largest <= 2 * tokens
    assert (len(band.documents.starts), band.documents.longest, band.before, band.after) == (67, 1000, 511, 0)


@pytest.mark.parametrize("kind", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["causal", "bidirectional", "window", "two-sided window", "chunks"])
def test_in_a_flat_row_each_token_sees_the_keys_that_it_saw_in_its_own_row(name, kind):
    function = mu.chunked_causal_mask_function(3, on_device([0, 5, 2])) if name == "chunks" else FUNCTIONS[name]()
    real = torch.tensor([[1, 1, 1, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1, 1, 1]]).bool()
    sizes = {"padded": real.to(DEVICE), "batch": 3, "queries": 9, "keys": 9}
    with inside_a_model():
        CURRENT_PADDING.set(Padding(real, real, DEVICE))
        flat = recipe_of(build(function, kind=kind, **sizes)).structure.for_needed_tokens()
    rows = zip(build(function, **sizes)[:, 0], sizes["padded"], strict=True)
    expected = torch.block_diag(*[mask[own][:, own] for mask, own in rows])[None, None]
    assert torch.equal(flat.allowed(), expected)
    assert name == "chunks" or torch.equal(band_as_mask(flat.ranges.band, 1), expected)


def test_a_mask_for_other_padding_is_not_made_flat():
    with inside_a_model():
        CURRENT_PADDING.set(Padding(*[padding("left").bool().cpu()] * 2, DEVICE))
        assert recipe_of(build(padded=padding("right"))).structure.padding is None
