"""What a step leaves behind, when the script keeps its loss or when it fails."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import liger_autopatch as la
from liger_autopatch.core import runtime
from liger_autopatch.graphs import policy
from tests.habits.harness import LOSS, model_of, new_tensors, with_lora
from tests.support.activation import activate_afresh
from tests.support.blocks import ran
from tests.support.compare import DEVICE
from tests.support.models import stacked_only, tiny_batch

LENGTH = 25


def own_loss(model, batch):
    return model(**batch).loss


def padded(model, batch):
    length = batch["labels"].shape[1]
    mask = torch.arange(length, device=DEVICE) < torch.tensor([[length], [length // 3]], device=DEVICE)
    return model(batch["input_ids"], mask.long(), labels=batch["labels"].where(mask, -100)).loss


def shared(model, batch):
    batch["input_ids"][1, :5] = batch["input_ids"][0, :5]
    return model(**batch).loss


def padded_and_shared(model, batch):
    batch["input_ids"][1, :7] = batch["input_ids"][0, :7]
    return padded(model, batch)


def packed(model, batch):
    positions = torch.arange(batch["labels"].numel(), device=DEVICE)[None] % 4
    return model(**{name: x.view(1, -1) for name, x in batch.items()}, position_ids=positions).loss


def of_chosen_rows(model, batch):
    is_chosen = batch["labels"] >= 0
    return F.cross_entropy(model(batch["input_ids"]).logits[is_chosen], batch["labels"][is_chosen])


def tempered(model, batch):
    ids = batch["input_ids"]
    return (model(ids).logits / (1 + ids[..., None] % 2)).log_softmax(-1).gather(-1, ids[..., None]).mean()


def of_the_bare_head(model, batch):
    logits = model.lm_head(model.model(batch["input_ids"]).last_hidden_state)
    return logits.logsumexp(-1).mean() + logits[..., 3].mean()


def distilled(model, batch):
    with torch.no_grad():
        teacher = model(batch["input_ids"].flip(1)).logits
    terms = F.kl_div(model(batch["input_ids"]).logits.log_softmax(-1), teacher.softmax(-1), reduction="none")
    return (terms.sum(-1) * (batch["labels"] >= 0)).mean()


def hooked(model):
    """Its layers have no plan, its MLP calls its children, and its head runs stock code."""
    for module in (model.model.layers[0].mlp.down_proj, model.model.layers[0].self_attn.k_proj):
        module.register_forward_hook(lambda *_: None)
    model.lm_head.forward = lambda x: F.linear(x, model.lm_head.weight)
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def with_adapted_experts():
    return with_lora(model_of("mixtral"), [], target_parameters=["experts.gate_up_proj", "experts.down_proj"])


# Each has a model, a loss and a kernel that must run.
STEPS = {
    "tied": (lambda: model_of("qwen3", tie_word_embeddings=True), own_loss, "tied_embedding"),
    "hooked": (lambda: hooked(model_of()), own_loss, "cross_entropy"),
    "checkpointed": (lambda: checkpointed(model_of()), own_loss, LOSS),
    "padded": (lambda: model_of(layers=2), padded, "unpad"),
    "shared": (lambda: model_of(layers=2), shared, "shared_prefix"),
    "padded and shared": (lambda: checkpointed(model_of(layers=2)), padded_and_shared, "shared_prefix"),
    "packed": (model_of, packed, "attention"),
    "eager and capped": (lambda: model_of("gemma2", attn_implementation="eager"), own_loss, "attention"),
    "lora": (lambda: with_lora(model_of(), lora_dropout=0.1), own_loss, "lora"),
    "experts": (lambda: model_of("mixtral"), own_loss, "moe"),
    "adapted experts": (with_adapted_experts, own_loss, "lora"),
    "chosen rows": (model_of, of_chosen_rows, "fused_logprobs"),
    "tempered": (model_of, tempered, "fused_logprobs"),
    "bare head": (model_of, of_the_bare_head, "fused_logprobs"),
    "distilled": (model_of, distilled, "distillation"),
}
NAMES = [pytest.param(name, marks=[stacked_only] if "experts" in name else []) for name in STEPS]


@pytest.fixture
def _no_fallback_in_backward():
    """Overrides the fixture that forbids such a fallback, since these tests break kernels on purpose."""


@pytest.fixture(autouse=True)
def _no_captures(monkeypatch):
    """On a GPU, timing could start a capture in any step, and its buffers are meant to outlive that step."""
    monkeypatch.setattr(policy, "TIMINGS", sys.maxsize)


@pytest.fixture
def no_launches(monkeypatch):
    """The values do not matter here, and the interpreter is slow."""
    monkeypatch.setattr(runtime.Kernel, "_interpret", lambda *_: None)


@pytest.mark.parametrize("name", NAMES)
def test_a_summed_loss_keeps_nothing_for_each_position(patched, name):
    build, loss_of, kernel = STEPS[name]
    model = build()

    def step():
        loss = loss_of(model, tiny_batch(model))
        loss.backward()
        model.zero_grad()
        return loss

    total = step()
    with new_tensors() as alive:
        total += step()
        assert all(x.untyped_storage().nbytes() <= 8 for x in alive()), [(x.shape, x.dtype) for x in alive()]
    assert ran()[kernel]


def in_the_package(fail):
    """Calls `fail` as each of the package's functions starts, in this thread."""

    def trace(frame, _event, _argument):
        if frame.f_globals.get("__name__", "").startswith("liger_autopatch") and frame.f_code.co_name.isidentifier():
            fail(object())

    stack = contextlib.ExitStack()
    stack.callback(sys.settrace, None)
    sys.settrace(trace)
    return stack


def in_a_kernel(fail):
    launch = "_interpret" if runtime.INTERPRETED else "_launch"
    return mock.patch.object(runtime.Kernel, launch, lambda kernel, *_: fail(kernel))


@pytest.mark.filterwarnings("ignore:liger-autopatch")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("failing", "error", "stride", "is_first"),
    [
        pytest.param(in_the_package, torch.OutOfMemoryError, 17, False, id="anywhere"),
        pytest.param(in_a_kernel, torch.OutOfMemoryError, 3, True, id="in a first step"),
        pytest.param(in_a_kernel, ValueError, 1, True, id="a broken kernel"),
    ],
)
def test_a_failed_step_is_freed_without_the_collector(patched, no_launches, name, failing, error, stride, is_first):
    build, loss_of, kernel = STEPS[name]
    model = build()
    batch = tiny_batch(model, length=LENGTH)

    def step(target):
        """Fails at the place that has this number, and returns the number of places."""
        places = {}

        def fail(place):
            if places.setdefault(place, len(places)) == target:
                raise error

        with contextlib.suppress(torch.OutOfMemoryError), failing(fail):
            loss_of(model, batch).backward()
        # torch may leave a failed backward pass's tasks in its device's queue until the next pass.
        torch.ones((), requires_grad=True, device=model.device).exp().backward()
        model.zero_grad()
        return len(places)

    step(None)
    count = step(None)
    assert count and ran()[kernel]
    for target in range(0, count, stride):
        if is_first:
            la.deactivate()
            activate_afresh()
        with new_tensors() as alive:
            step(target)
            # Stand-ins, which recognition makes and may leave to the collector, have other sizes.
            left = [x.shape for x in alive() if x.is_floating_point() and {LENGTH, 2 * LENGTH} & {*x.shape[:-1]}]
            assert not left, f"after a failure at place {target}"
