"""Random prefix trees, with random paddings and windows, give stock's results in every way of running."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import liger_autopatch as la
from liger_autopatch.batch import prefixes
from tests.batch.harness import step, trainers_loss, with_logits
from tests.batch.sharing.harness import KERNELS, batch_of, reasons, shared_tokens, small, with_positions
from tests.batch.sharing.test_batches import loss_on_everything
from tests.batch.sharing.test_generation import first_pass
from tests.support.activation import activate_afresh

pytestmark = pytest.mark.usefixtures("quick_attention")
# Each has its kernels, its script, and whether it computes the padding in the same flat row.
WAYS = {
    "under Trainer": (KERNELS, trainers_loss, False),
    "in a plain loop": (KERNELS, with_logits, False),
    "without unpad": ("attention,shared_prefix", loss_on_everything, True),
    "in a first pass": (KERNELS, first_pass, True),
}
SEEDED = functools.partial(
    settings, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def trees(draw):
    """Each row continues some part of an earlier one, which may be none of it or all of it."""
    texts = [draw(st.text("abc", min_size=3, max_size=8))]
    for _ in range(draw(st.integers(1, 5))):
        earlier = draw(st.sampled_from(texts))
        texts.append(earlier[: len(earlier) - draw(st.integers(0, len(earlier)))] + draw(st.text("abc", max_size=4)))
    texts, side = draw(st.permutations(texts)), draw(st.sampled_from(["left", "right", "both"]))
    width = max(map(len, texts)) + draw(st.integers(0, 2))
    lefts = [{"left": width - len(x), "right": 0}.get(side, draw(st.integers(0, width - len(x)))) for x in texts]
    return [("." * left + text).ljust(width, ".") for left, text in zip(lefts, texts, strict=True)]


def count_copies(rows, has_positions, with_padding):
    """Counts with a set of all the prefixes, and so owes nothing to the search by sorting."""
    texts = [(0 if has_positions else len(row) - len(row.lstrip(".")), row.strip(".")) for row in rows]
    every = [(start, text[: end + 1]) for start, text in texts for end in range(len(text))]
    padding = sum(row.count(".") for row in rows) - sum(row.count(".") for row in set(rows))
    return len(every) - len(set(every)) + padding * with_padding


@functools.cache
def model_with(window, backend, reentrant):
    model = small("mistral", sliding_window=window)
    model.set_attn_implementation(backend)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@SEEDED(max_examples=200)
@given(trees(), st.booleans())
def test_the_search_finds_every_copy(rows, with_padding):
    batch = {name: value.cpu().numpy() for name, value in batch_of(rows).items()}
    ids, real = batch["input_ids"], batch["attention_mask"] != 0
    sources = prefixes.find_sources(ids[..., None], real, with_padding)
    assert np.count_nonzero(sources != np.arange(ids.size)) == count_copies(rows, True, with_padding)
    assert (sources[sources] == sources).all() and (ids.ravel()[sources] == ids.ravel()).all()
    assert not (copies := count_copies(rows, True, False)) or prefixes.could_save(ids, real, copies)


@pytest.mark.parametrize("way", WAYS)
def test_random_trees(way):
    kernels, script, computes_padding = WAYS[way]
    activate_afresh(kernels)
    models = st.tuples(
        st.sampled_from([None, 2, 5]), st.sampled_from(["sdpa", "eager"]), st.sampled_from([None, False, True])
    )

    @SEEDED(max_examples=30)
    @given(trees(), models, st.booleans())
    def matches_stock(rows, options, has_positions):
        model, batch = model_with(*options), (with_positions if has_positions else dict)(batch_of(rows))
        with la.disabled():
            stock = step(model, batch, script)
        before = shared_tokens()
        torch.testing.assert_close(step(model, batch, script), stock, rtol=1e-4, atol=1e-4)
        size, padding = len(rows) * len(rows[0]), "".join(rows).count(".")
        is_whole = computes_padding or padding < 0.05 * size
        copies = count_copies(rows, has_positions, is_whole)
        assert shared_tokens() - before == copies * (10 * copies >= size - padding * (not is_whole)), reasons()

    matches_stock()
    assert shared_tokens()
