"""Generation with `decode` forced on, and comparisons of its logits with stock's."""

import contextlib
from unittest import mock

import torch

import liger_autopatch as la
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.graphs.decoding import model_pattern, runs
from liger_autopatch.registry import PATTERNS
from tests.support.compare import DEVICE
from tests.support.configs import FIRST_SPECIAL_TOKEN
from tests.support.graphs import forced_replay

[_WHOLE_CALLS] = (x for x in PATTERNS if isinstance(x, model_pattern.ModelDecodePattern))


@contextlib.contextmanager
def forced_decoding():
    """Runs are formed at a call's first token, and captured at its second. Its fifth may be replayed whole."""
    at_once = mock.patch.object(runs, "EARNING", 1), mock.patch.object(model_pattern, "LEAST_TOKENS", 0)
    with forced_replay() as device, at_once[0], at_once[1]:
        yield device


def prompts(lengths=(6, 4), seed=0):
    """Rows of these lengths, padded on the left."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(4, FIRST_SPECIAL_TOKEN, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(DEVICE), "attention_mask": mask.to(DEVICE)}


def generate(model, batch, count=5, **options):
    """Exactly `count` new tokens, whatever they are."""
    settings = {"max_new_tokens": count, "eos_token_id": [], "pad_token_id": 0, "do_sample": False, "use_cache": True}
    return model.generate(**batch, **settings | {"disable_compile": True} | options)


def forced_logits(model, batch, count=5, **options):
    """Each token's logits, where the tokens are the same for every model."""

    def force(input_ids, scores):
        generator = torch.Generator().manual_seed(input_ids.shape[1])
        tokens = torch.randint(4, FIRST_SPECIAL_TOKEN, (len(scores), 1), generator=generator)
        return torch.zeros_like(scores).scatter_(1, tokens.to(scores.device), 1.0)

    found = []
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    hook = inner.register_forward_hook(lambda _, __, outputs: found.append(outputs.logits[:, -1].clone()))
    with hook:
        generate(model, batch, count, logits_processor=[force], **options)
    return torch.stack(found)


def entries(of_models=False):
    """The layers' entries, or else those of the models around them."""
    models = {(x.patched.module, x.patched.name) for x in DISPATCHERS.values() if x.finders.get(_WHOLE_CALLS)}
    found = [entry for entry in la.report().symbols if entry.kernel == "decode"]
    return [entry for entry in found if ((entry.module, entry.name) in models) == of_models]


def whole_calls():
    """How many calls of a model ran none of its Python."""
    return sum(entry.kernel_calls for entry in entries(of_models=True))


def decoded():
    """How many calls of a layer were served from a graph."""
    return sum(entry.kernel_calls for entry in entries())


def graphs():
    return sum(entry.graphs for entry in entries())


def reasons(of_models=False):
    return " | ".join(f"{entry.reason} {entry.error or ''}".strip() for entry in entries(of_models) if entry.reason)
