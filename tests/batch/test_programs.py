"""Random programs on a model's results see stock's values, whenever they start and whatever they read."""

import copy
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import liger_autopatch as la
from tests.batch.harness import (
    BACKWARD,
    BOTH,
    KEPT,
    LEFT,
    NEVER,
    RIGHT,
    WITH_LOSSES,
    expecting,
    noise_like,
    padded,
    small,
    trainers_loss,
)
from tests.support.activation import activate_afresh

STEPS = 3
SOURCES = {
    "logits": lambda outputs: outputs.logits,
    "last hidden states": lambda outputs: outputs.hidden_states[-1],
    "earlier hidden states": lambda outputs: outputs.hidden_states[1],
    "keys": lambda outputs: (outputs.get("cache") or outputs["past_key_values"]).layers[1].keys[:, 0],
}
# Each maps values of (rows, length, width), and the mask as (rows, length, 1), to values of the same rank.
STAGES = {
    "mask": lambda x, mask: x * mask,
    "select": lambda x, mask: x.where(mask.bool(), 0),
    "detach": lambda x, mask: x.detach(),
    "normalise": lambda x, mask: x / x.norm(dim=-1, keepdim=True).clamp(min=1e-3),
    "square": lambda x, mask: x.square(),
    "shift": lambda x, mask: x.roll(-1, 1),
    "centre": lambda x, mask: x - x.mean(1, keepdim=True),
    "columns": lambda x, mask: x[..., :5],
    "edit": lambda x, mask: x.clone().masked_fill_(mask == 0, 1.0),
}
ENDS = {
    "all": lambda x: x,
    "last position": lambda x: x[:, -1],
    "first position": lambda x: x[:, 0],
    "mean": lambda x: x.mean(1),
    "largest": lambda x: x.logsumexp(1),
}


class Read(NamedTuple):
    source: str
    stages: list
    end: str
    moment: str  # "in the loss", "before backward", "after backward" or "after the step"
    first_step: int
    edits_source: bool

    def value(self, sources, batch):
        x, mask = sources[self.source], batch["attention_mask"][..., None]
        if self.edits_source and self.source == "logits" and self.moment.startswith("after"):
            x.detach()[:, -1].mul_(2)
        for name in self.stages:
            x = STAGES[name](x, mask)
        return ENDS[self.end](x)


reads = st.builds(
    Read,
    st.sampled_from(list(SOURCES)),
    st.lists(st.sampled_from(list(STAGES)), max_size=3),
    st.sampled_from(list(ENDS)),
    st.sampled_from(["in the loss", "in the loss", "before backward", "after backward", "after the step"]),
    st.integers(0, STEPS - 1),
    st.booleans(),
)


def train_step(model, program, step, rows):
    """What the program saw, and whether a gradient reached a padded position."""
    batch, seen = padded(rows, step), {}
    due = {at: read for at, read in enumerate(program) if step >= read.first_step}
    outputs = model(**batch, output_hidden_states=True) if due else None
    loss = outputs.loss if due else model(**batch).loss if step % 2 else trainers_loss(model, batch)["loss"]

    sources = {read.source: SOURCES[read.source](outputs) for read in due.values()}

    def run(moment):
        return {at: read.value(sources, batch) for at, read in due.items() if read.moment == moment}

    terms = [(x * noise_like(x)).mean() for x in run("in the loss").values()]
    reaches = False
    if any(term.requires_grad for term in terms) and model.is_stock:
        grads = torch.autograd.grad(sum(terms), list(sources.values()), retain_graph=True, allow_unused=True)
        reaches = any(grad is not None and grad[batch["attention_mask"] == 0].any() for grad in grads)
    seen |= run("before backward") | {"loss": loss + sum(terms)}
    seen["loss"].backward()
    seen |= run("after backward") | {name: weight.grad for name, weight in model.named_parameters()}
    with torch.no_grad():
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad
    model.zero_grad()
    return {name: x.detach() + 0 for name, x in (seen | run("after the step")).items()}, bool(due), reaches


@pytest.mark.usefixtures("quick_attention")
@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(reads, min_size=1, max_size=3), st.sampled_from([RIGHT, LEFT, BOTH]))
def test_a_program_sees_stocks_values(program, rows):
    ours = small(num_hidden_layers=2, use_cache=True)
    stock = copy.deepcopy(ours)
    ours.is_stock, stock.is_stock, has_reached = False, True, False
    activate_afresh(WITH_LOSSES)
    for step in range(STEPS):
        with la.disabled():
            expected, is_read, reaches = train_step(stock, program, step, rows)
        if has_reached:  # Some layers now expect such gradients, and the others do not.
            found, *_ = train_step(ours, program, step, rows)
        else:
            with expecting(KEPT if reaches else BACKWARD if is_read else NEVER):
                found, *_ = train_step(ours, program, step, rows)
        has_reached |= reaches
        for name, value in expected.items():
            assert (found[name] - value).norm() <= 1e-4 * value.norm() + 1e-6, (step, name)
