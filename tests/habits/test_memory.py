"""What saved-tensor hooks are given, and what kept logits hold on to."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import liger_autopatch as la
from liger_autopatch.ops.loss.head.pattern import RECENT
from tests.habits.harness import LOSS, live_bytes, model_of, offloading, with_lora
from tests.ops.loss.logits.harness import counting_builds
from tests.support.activation import activate_afresh
from tests.support.blocks import ran
from tests.support.compare import DEVICE
from tests.support.configs import HIDDEN
from tests.support.models import tiny_batch

VOCABULARY, ROWS = 2000, 96
HEAD_BYTES = 4 * VOCABULARY * HIDDEN


def log_probabilities(model, batch):
    return model(batch["input_ids"]).logits.log_softmax(-1).gather(-1, batch["input_ids"][..., None]).mean()


def written_loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).logits.flatten(0, 1), batch["labels"].flatten())


@pytest.mark.parametrize("loss_of", [lambda model, batch: model(**batch).loss, written_loss, log_probabilities])
@pytest.mark.parametrize(("family", "has_lora"), [("llama", False), ("llama", True), ("gemma2", False)])
def test_an_offloader_gets_no_logits_and_less_than_from_stock_and_hands_all_back(family, has_lora, loss_of):
    model = model_of(family, vocab_size=VOCABULARY, tie_word_embeddings=True)
    model = with_lora(model) if has_lora else model

    def offloaded():
        held = {}
        with offloading(held):
            loss = loss_of(model, tiny_batch(model, length=ROWS // 2))
        sizes = [tensor.nbytes for tensor in held.values()]
        gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        assert not held
        return sizes, gradients

    stock_sizes, expected = offloaded()
    activate_afresh()
    with counting_builds() as builds:
        sizes, found = offloaded()
    torch.testing.assert_close(found, expected)
    assert max(sizes) <= HEAD_BYTES < max(stock_sizes) and sum(sizes) < 0.75 * sum(stock_sizes)
    assert not builds.call_count and ran()[LOSS] + ran()["fused_logprobs"] == 1


def test_a_kept_loss_holds_nothing_after_backward():
    activate_afresh("all,-replay")  # On a GPU, the second step may capture a graph, which has buffers of its own.
    model, kept = model_of(vocab_size=VOCABULARY), []

    def after_a_step():
        kept.append(log_probabilities(model, tiny_batch(model)) + model(**tiny_batch(model)).loss)
        kept[-1].backward()
        return live_bytes()

    first = after_a_step()
    assert after_a_step() - first < 1000 and ran()[LOSS] == 2


def test_a_loss_for_each_sample_saves_one_gradient_of_the_head(patched):
    model, saved = model_of(vocab_size=VOCABULARY), {}
    batch = tiny_batch(model, length=ROWS // 2)

    def gradients():
        logits, labels = model(batch["input_ids"]).logits.flatten(0, 1), batch["input_ids"].flatten()
        loss = sum(map(F.cross_entropy, logits.split(8), labels.split(8)))
        return torch.autograd.grad(loss, list(model.parameters()))

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        found = gradients()
    with la.disabled():
        torch.testing.assert_close(found, gradients(), rtol=1e-4, atol=1e-5)
    assert [x.nbytes for x in saved.values()].count(HEAD_BYTES) == 2  # the head itself, and one gradient
    assert ran()["fused_logprobs"] == ROWS // 8


@pytest.mark.parametrize("how", ["plain", "autocast", "hooked"])
def test_rows_kept_by_a_logit_lens_share_one_head_and_then_let_it_go(patched, how):
    model, kept = model_of(layers=4, vocab_size=VOCABULARY).eval(), []
    la.activate(f"{LOSS},fused_logprobs")
    if how == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)

    def keep(_layer, _args, y):
        kept.append(model.lm_head(model.model.norm(y[0] if isinstance(y, tuple) else y))[:, -1].softmax(-1))

    for layer in model.model.layers:
        layer.register_forward_hook(keep)
    sizes = [live_bytes()]
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, how == "autocast", cache_enabled=False):
        for _ in range(RECENT + 2):
            model(**tiny_batch(model))
            sizes.append(live_bytes())
        with la.disabled():
            model(**tiny_batch(model))
    assert sizes[1] - sizes[0] < 1.5 * HEAD_BYTES
    assert sizes[-1] - sizes[-2] < 1.5 * sum(row.nbytes for row in kept[:4])
    torch.testing.assert_close(kept[:4], kept[-4:])
    assert ran()[LOSS] == RECENT + 2


def test_rows_kept_from_a_frozen_head_outlive_a_load_and_keep_no_copy(patched):
    model = with_lora(model_of(vocab_size=VOCABULARY))
    other = {name: value + 1 for name, value in copy.deepcopy(model.state_dict()).items()}
    batch, kept, before = tiny_batch(model), [], live_bytes()
    with la.disabled(), torch.no_grad():
        expected = model(**batch).logits[0, -1].clone()
    for _ in range(RECENT):
        outputs = model(**batch)
        outputs.loss.backward()
        kept.append(outputs.logits[0, -1].detach().clone())
    del outputs
    assert live_bytes() - before < 0.5 * HEAD_BYTES
    model.load_state_dict(other)
    model(**batch).loss.backward()
    assert ran()[LOSS] == 2 * RECENT + 1  # Each row is computed by itself.
    torch.testing.assert_close(kept, [expected] * RECENT)


KEEPERS = {
    "clone": lambda z: z[0, -1].clone(),
    "softmax": lambda z: z[:, -1].softmax(-1),
    "index": lambda z: z[[0, 1], [3, 5]],
    "cast": lambda z: z[0, -1].half(),
    "more rows": lambda z: z[0, :5].clone(),  # too many to compute at once
}


@pytest.mark.parametrize("name", KEEPERS)
@torch.no_grad()
def test_rows_kept_from_several_old_outputs_let_the_head_go(patched, name):
    model = model_of(vocab_size=VOCABULARY).eval()
    la.activate(f"{LOSS},fused_logprobs")
    batches, before = [tiny_batch(model, length=ROWS, seed=seed) for seed in range(RECENT + 2)], live_bytes()
    kept = [KEEPERS[name](outputs.logits) for outputs in [model(**batch) for batch in batches]]
    for _ in range(RECENT if name == "more rows" else 0):
        model(**batches[0])
    assert live_bytes() - before < 0.5 * HEAD_BYTES and ran()[LOSS] >= len(batches)
    with la.disabled():
        torch.testing.assert_close(kept, [KEEPERS[name](model(**batch).logits) for batch in batches])


def test_adapters_over_opaque_layers_share_the_input_that_they_save(patched):
    class Opaque(torch.nn.Linear):
        """It behaves like a quantised layer: its parent cannot compute it, and its layer has no plan."""

        def forward(self, x):
            return F.linear(x, self.weight) * float(self.weight[0, 0] * 0 + 1)

    model, saved = with_lora(model_of(dtype=torch.bfloat16), ["q_proj", "k_proj", "v_proj"]), []
    for module in model.modules():
        if hasattr(module, "base_layer"):
            module.base_layer.__class__ = Opaque
    model.enable_input_require_grads()
    inputs, forward = [], Opaque.forward
    Opaque.forward = lambda layer, x: inputs.append(x) or forward(layer, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        model(**tiny_batch(model))
    assert [x.data_ptr() for x in saved].count(inputs[-1].data_ptr()) == ran()["lora"] == 3


def divergence(student, teacher):
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="sum")


def of_slices(student, teacher, tokens, loss_of):
    with torch.no_grad():
        others = teacher.model(tokens).last_hidden_state
    for own, other in zip(student.model(tokens).last_hidden_state.split(2, 1), others.split(2, 1), strict=True):
        yield loss_of(student.lm_head(own), torch.no_grad()(teacher.lm_head)(other))


def of_calls(student, teacher, tokens, loss_of):
    for part in tokens.split(2, 1):
        yield loss_of(student(part).logits, torch.no_grad()(teacher)(part).logits)


@pytest.mark.parametrize("losses", [of_slices, of_calls])
@pytest.mark.parametrize(
    ("loss_of", "kernel"),
    [
        (divergence, "distillation"),
        (lambda logits, _: F.cross_entropy(logits[0], torch.arange(2, device=DEVICE)), "fused_logprobs"),
    ],
)
def test_many_short_losses_before_one_backward_hold_few_heads(losses, loss_of, kernel):
    student, teacher = (model_of(vocab_size=VOCABULARY, seed=seed) for seed in (0, 1))
    tokens = torch.arange(24, device=DEVICE)[None]

    def step():
        before, total = live_bytes(), sum(losses(student, teacher, tokens, loss_of))
        return live_bytes() - before, total, torch.autograd.grad(total, list(student.parameters()))

    _, *expected = step()
    activate_afresh("fused_logprobs,distillation")
    held, *found = step()
    assert ran()[kernel] == 12 and held < 5 * HEAD_BYTES  # two weights, and two gradients
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_lone_head_may_be_stepped_between_the_backward_passes_of_many_losses(is_seen):
    def train():
        model = model_of(vocab_size=VOCABULARY).requires_grad_(False)
        weight, parts = model.lm_head.weight.requires_grad_(), torch.arange(16, device=DEVICE).view(4, 1, 4)
        for loss in [model(part, labels=part).loss for part in parts]:
            (grad,) = torch.autograd.grad(loss, weight)
            (weight.detach() if is_seen else weight.data).sub_(grad)
        return weight

    expected = train()
    activate_afresh(LOSS)
    torch.testing.assert_close(train(), expected)
    assert ran()[LOSS] == 4


def test_logits_without_gradients_let_the_original_weight_go():
    model = model_of(vocab_size=VOCABULARY)
    activate_afresh("fused_logprobs")
    with torch.no_grad():
        logits = model(tiny_batch(model)["input_ids"]).logits
    weight = model.lm_head.weight
    memory, weight.data = weakref.ref(weight.untyped_storage()), weight.data.clone()
    gc.collect()
    assert memory() is None and not logits.state.source.is_dense
