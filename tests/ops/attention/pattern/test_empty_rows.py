"""SDPA's backends differ on a query that sees no key. The kernel follows the one that stock would have run."""

import functools

import pytest
import torch
import torch.nn.functional as F

from liger_autopatch.batch.mask import recipe_of
from liger_autopatch.core.tracing import sandbox
from liger_autopatch.core.tracing.library import is_harmless
from liger_autopatch.ops.attention import empty_rows as attention_empty_rows
from tests.ops.attention.pattern.harness import (
    assert_only_the_kernel_ran,
    assert_same_bits,
    assert_stock_because,
    batches,
    build,
    inside_a_model,
    small,
)
from tests.support.steps import assert_step_matches_stock


@pytest.fixture
def backend(monkeypatch):
    """Gives torch's function a backend that attends by `change(mask)`."""
    stock = F.scaled_dot_product_attention

    def use(change):
        @functools.wraps(stock)
        def scaled_dot_product_attention(q, k, v, attn_mask=None, **options):
            if torch.overrides.has_torch_function_unary(q):  # so that a probe records one call, as it does of torch's
                return stock(q, k, v, attn_mask, **options)
            return stock(q, k, v, change(attn_mask), **options)

        monkeypatch.setattr(F, "scaled_dot_product_attention", scaled_dot_product_attention)
        monkeypatch.setattr(attention_empty_rows, "_found", {})
        monkeypatch.setattr("liger_autopatch.ops.attention.pattern.why_sdpa_is_chosen", lambda: None)
        # The recorder refuses a replaced torch function, so it must take this one for torch's own.
        monkeypatch.setattr(sandbox, "is_harmless", lambda x: x is scaled_dot_product_attention or is_harmless(x))

    return use


def test_a_backend_in_which_it_sees_every_key(backend):
    backend(lambda mask: mask | ~mask.any(-1, keepdim=True))
    assert_step_matches_stock(small(), batches("left"))
    assert_only_the_kernel_ran()


def test_a_backend_that_does_something_else(backend):
    backend(lambda mask: mask | (~mask.any(-1, keepdim=True) & (torch.arange(mask.shape[-1]).to(mask.device) == 0)))
    model = small()
    assert_same_bits(model, batches("left")(model))
    assert_stock_because("sees no key")


def test_queries_after_a_cache_are_known_to_see_a_key():
    with inside_a_model():
        after, beyond = (recipe_of(build(queries=4, keys=12, q_offset=at)).structure for at in (8, 9))
    assert not after.has_empty_rows and beyond.has_empty_rows
