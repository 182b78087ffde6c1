"""Padded batches, and a comparison with stock that also says how their padding was treated."""

import contextlib
import copy
import functools
import tempfile

import torch
from transformers import Trainer, TrainingArguments

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, pooled_differences
from tests.support.configs import FIRST_SPECIAL_TOKEN
from tests.support.models import tiny_model
from tests.support.reference import fp64_tolerated, precise_copy

KERNELS = "attention,unpad"
WITH_LOSSES = f"{KERNELS},fused_linear_cross_entropy,fused_logprobs"
NEVER, BACKWARD, KEPT = "never computed", "skipped in backward", "kept"
RIGHT, LEFT, BOTH = ("11111111", "11100000", "11111000"), ("11111111", "00000111", "00011111"), ("01111100", "00011111")


def small(model_type="llama", *args, **overrides):
    """One layer of two heads, since attention in Triton's interpreter is what these tests spend their time on."""
    heads = {"num_key_value_heads": 1} if model_type in ("llama", "mistral", "mixtral") else {}
    return tiny_model(model_type, *args, **{"num_hidden_layers": 1, "num_attention_heads": 2, **heads, **overrides})


def padded(rows=RIGHT, seed=0, pad=0):
    mask = torch.tensor([[int(digit) for digit in row] for row in rows])
    ids = torch.randint(4, FIRST_SPECIAL_TOKEN, mask.shape, generator=torch.Generator().manual_seed(seed))
    return as_batch(ids, mask, pad)


def as_batch(ids, mask, pad):
    """No padded position has a loss: each row's first real token has no label either."""
    labels = ids.masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)
    batch = {"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask, "labels": labels}
    return {name: value.to(DEVICE) for name, value in batch.items()}


def inputs(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def noise_like(x):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x)


def own_loss(model, batch):
    outputs = model(**batch)
    return {"loss": outputs.loss}


@functools.cache
def _trainer():
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng():
        arguments = TrainingArguments(folder, use_cpu=DEVICE.type == "cpu", report_to=[])
        return Trainer(torch.nn.Linear(1, 1), arguments)


def trainers_loss(model, batch):
    """Trainer drops every other result."""
    return {"loss": _trainer().compute_loss(model, batch)}


def masked_hidden(model, batch):
    """A loss for a base model that is called directly."""
    hidden = model(**inputs(batch)).last_hidden_state
    return {"loss": (hidden * batch["attention_mask"][..., None] * noise_like(hidden)).sum(), "hidden states": hidden}


def with_logits(model, batch):
    outputs = model(**batch)
    return {"loss": outputs.loss, "logits": outputs.logits + 0}


# There is a script for each way of skipping.
MODES = {NEVER: trainers_loss, BACKWARD: with_logits}


def step(model, batch, script=own_loss):
    """`script` returns named tensors, of which "loss" is differentiated."""
    model.zero_grad(set_to_none=True)
    results = script(model, copy.deepcopy(batch))
    if results["loss"].requires_grad:
        results["loss"].backward()
    gradients = {f"gradient of {name}": weight.grad for name, weight in model.named_parameters()}
    return {name: None if value is None else value.detach() for name, value in (results | gradients).items()}


def unpad_entries():
    return [entry for entry in la.report().symbols if entry.kernel == "unpad"]


def skips():
    return sum(entry.kernel_calls for entry in unpad_entries())


def reasons():
    return " | ".join(entry.reason or "" for entry in unpad_entries())


@contextlib.contextmanager
def expecting(mode):
    __tracebackhide__ = True

    def counts():
        return [
            sum(getattr(entry, name) for entry in unpad_entries()) for name in ("uncomputed_tokens", "skipped_tokens")
        ]

    before = counts()
    yield
    uncomputed, skipped = (now > then for now, then in zip(counts(), before, strict=True))
    assert (NEVER if uncomputed else BACKWARD if skipped else KEPT) in (mode if type(mode) is set else {mode}), (
        reasons()
    )


def assert_stocks(model, make_batch=padded, script=with_logits, mode=BACKWARD, reason=""):
    """Every result follows the accuracy rule, at padded positions too."""
    __tracebackhide__ = True
    with la.disabled():
        reference = precise_copy(model)

    def trial(seed):
        batch = make_batch(seed=seed + 1)
        wide = {
            k: v.to(reference.dtype) if torch.is_tensor(v) and v.is_floating_point() else v for k, v in batch.items()
        }
        with la.disabled():
            stock = step(model, batch, script)
            with fp64_tolerated():
                precise = step(reference, wide, script)
        with expecting(mode):
            return step(model, batch, script), stock, precise

    differences = pooled_differences(map(trial, range(16)))
    assert not differences, differences
    assert reason in reasons(), reasons()


def check(model, rows=RIGHT, script=with_logits, mode=BACKWARD, reason="", kernels=KERNELS, change=lambda batch: batch):
    __tracebackhide__ = True

    def make_batch(seed):
        return change(padded(rows, seed, getattr(model.config, "pad_token_id", None) or 0))

    activate_afresh(kernels)
    assert_stocks(model, make_batch, script, mode, reason)


def check_both(model, rows=RIGHT, **options):
    __tracebackhide__ = True
    for mode, script in MODES.items():
        check(model, rows, script, mode, **options)
