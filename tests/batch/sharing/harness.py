"""Batches whose rows share prefixes, and a comparison with stock that also counts the shared tokens."""

import torch

import liger_autopatch as la
from tests.batch import harness as unpad
from tests.support.activation import activate_afresh
from tests.support.configs import FIRST_SPECIAL_TOKEN

KERNELS = "attention,unpad,shared_prefix"
# Each letter stands for one token, and a dot for padding.
PAIRS = ("abcdefg..", "hijkl....", "abcdxyzuv", "hijmn....")  # 7 copies
GROUPS = ("..abcde.", "fghijk..", "..abcxyz", "fghijlm.", "..abcu..")  # 11 copies
TREE = ("abcdefgh", "abxy....", "abcdez..", "abcd....", "abxy....", "qrs.....")  # 15 copies
UNPADDED = ("abcdefg", "abcdxyz", "abuvwqr")  # 6 copies


def small(model_type="llama", **overrides):
    return unpad.small(model_type, **{"num_hidden_layers": 2, "use_cache": False, **overrides})


def batch_of(rows, seed=0, pad=0):
    table = 4 + torch.randperm(FIRST_SPECIAL_TOKEN - 4, generator=torch.Generator().manual_seed(seed))
    mask = torch.tensor([[letter != "." for letter in row] for row in rows]).long()
    ids = table[torch.tensor([[max(ord(letter) - ord("a"), 0) for letter in row] for row in rows])]
    return unpad.as_batch(ids, mask, pad)


def without_mask(batch):
    return {name: value for name, value in batch.items() if name != "attention_mask"}


def with_positions(batch):
    """They count from each row's first real token, as in `generate`."""
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def without_gradients(model, batch):
    with torch.no_grad():
        return unpad.with_logits(model, batch)


def loss_on_everything(model, batch):
    logits = model(**batch).logits
    return {"loss": (logits * unpad.noise_like(logits)).sum(), "logits": logits + 0}


def entries():
    return [entry for entry in la.report().symbols if entry.kernel == "shared_prefix"]


def shared_tokens():
    return sum(entry.shared_tokens for entry in entries())


def reasons():
    return " | ".join(entry.reason or "" for entry in entries())


def assert_shared(copies, reason=""):
    """Every call has shared this many tokens. With no `reason`, every layer has."""
    __tracebackhide__ = True
    calls, others = (sum(getattr(entry, name) for entry in entries()) for name in ("kernel_calls", "stock_calls"))
    assert (bool(calls), bool(others)) == (bool(copies), not copies), reasons()
    assert shared_tokens() == copies * calls
    assert reason in reasons() if reason else not reasons().strip(" |"), reasons()


def check(model, rows, copies, script, mode, reason="", kernels=KERNELS, change=lambda batch: batch):
    """`mode` says how the padding is treated meanwhile."""
    __tracebackhide__ = True
    pad = getattr(model.config, "pad_token_id", None) or 0
    activate_afresh(kernels)
    unpad.assert_stocks(model, lambda seed: change(batch_of(rows, seed, pad)), script, mode)
    assert_shared(copies, reason)
