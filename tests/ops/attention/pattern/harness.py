"""Masks as a model would get them, batches that need one, and the report's account of attention."""

import contextlib
import inspect

import pytest
import torch
from transformers import masking_utils

import liger_autopatch as la
from liger_autopatch.core.dispatch.scope import Scope, running
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import run_step

LENGTH = 12
PADDINGS = {
    "right": ["111111111111", "111111100000"],
    "left": ["000111111111", "111111111111"],
    "both sides": ["001111111000", "011111111111"],
    "a whole row": ["000000000000", "111111111100"],
    "none": ["111111111111", "111111111111"],
    "middle": ["111100011111", "111111111100"],
}
PACKED = [[0, 1, 2, 3, 4, 0, 0, 1, 2, 3, 4, 5], [2, 3, 4, 0, 1, 2, 3, 4, 5, 6, 7, 8]]
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
EAGER = {"attn_implementation": "eager"}


def small(model_type="llama", **config):
    return tiny_model(model_type, **SMALL | config)


def assert_same_bits(model, batch):
    with la.disabled():
        stock = run_step(model, batch)
    torch.testing.assert_close(run_step(model, batch), stock, rtol=0, atol=0)


def padding(name):
    return torch.tensor([[int(digit) for digit in row] for row in PADDINGS[name]], device=DEVICE)


def batches(layout, **more):
    """A maker of batches with this padding, or "packed", or "dense". Padded positions keep their labels."""
    extra = {"attention_mask": padding(layout)} if layout in PADDINGS else {}
    if layout == "packed":
        extra = {"position_ids": torch.tensor(PACKED, device=DEVICE), "use_cache": False}
    return lambda model, seed=0: tiny_batch(model, seed=seed) | extra | more


@contextlib.contextmanager
def inside_a_model():
    outer, scope = running.scope, Scope(frozenset({"attention"}))
    running.scope = scope
    try:
        yield scope
    finally:
        running.scope = outer


def own(name):
    if not hasattr(masking_utils, name):
        pytest.skip(f"this transformers has no {name}")
    return getattr(masking_utils, name)


def build(function=None, padded=None, kind="sdpa", batch=2, queries=LENGTH, keys=LENGTH, q_offset=0, **more):
    builder = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[kind]
    if "q_length" in inspect.signature(builder).parameters:
        more |= {"q_length": queries, "q_offset": q_offset, "device": DEVICE}
    else:
        more |= {"cache_position": torch.arange(queries, device=DEVICE) + q_offset}
    return builder(
        batch_size=batch,
        kv_length=keys,
        mask_function=function or masking_utils.causal_mask_function,
        attention_mask=None if padded is None else padded.bool(),
        **{"allow_is_causal_skip": False, **more},
    )


def ours_and_stock(*args, **kwargs):
    with inside_a_model():
        ours = build(*args, **kwargs)
    return ours, build(*args, **kwargs)


def attention_rows():
    return [entry for entry in la.report().symbols if entry.kernel == "attention"]


def calls():
    """Of attention functions: on the kernel, and stock."""
    rows = [entry for entry in attention_rows() if "mask" not in entry.name]
    return sum(entry.kernel_calls for entry in rows), sum(entry.stock_calls for entry in rows)


def reasons():
    return " | ".join(entry.reason for entry in attention_rows() if entry.reason)


def assert_only_the_kernel_ran():
    __tracebackhide__ = True
    assert calls()[0] and not calls()[1], la.report()


def assert_stock_because(reason):
    __tracebackhide__ = True
    assert calls()[1] and not calls()[0] and reason in reasons(), la.report()


def masks_given_to(layer):
    """A list that gains each mask that this layer is called with."""
    seen = []

    def note(module, args, kwargs):
        seen.extend(x for x in (*args, *kwargs.values()) if torch.is_tensor(x) and x.ndim == 4)

    layer.register_forward_pre_hook(note, with_kwargs=True)
    return seen
