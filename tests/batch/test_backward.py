"""Where the script gets the padded positions, they have stock's values and take stock's gradients."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, AutoModelForMaskedLM

import liger_autopatch as la
from liger_autopatch.batch.padding import Padding
from liger_autopatch.batch.unpadding import backward
from tests.batch.harness import (
    BACKWARD,
    KEPT,
    KERNELS,
    LEFT,
    MODES,
    RIGHT,
    WITH_LOSSES,
    assert_stocks,
    check,
    expecting,
    inputs,
    masked_hidden,
    noise_like,
    own_loss,
    padded,
    reasons,
    small,
    step,
    trainers_loss,
    unpad_entries,
    with_logits,
)
from tests.habits.harness import new_tensors
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE

pytestmark = pytest.mark.usefixtures("quick_attention")
REACHES = "a gradient reaches its padded positions"
checkpointed = pytest.mark.parametrize("reentrant", [None, False, True])


@pytest.fixture
def always_surprised(monkeypatch):
    """Each gradient that reaches the padding comes as if it were the first."""
    monkeypatch.setattr(backward, "EXPECTING_CALLS", 0)


def two_layers(reentrant=None, *args, **options):
    model = small(*args, num_hidden_layers=2, **options)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def weighted(x):
    return (x * noise_like(x)).sum()


def unmasked(model, batch):
    return {"loss": weighted(model.base_model(**inputs(batch))[0])}


def cache_of(outputs):
    return outputs.get("cache") or outputs["past_key_values"]


@checkpointed
@pytest.mark.parametrize(("rows", "attention"), [(RIGHT, "sdpa"), (LEFT, "sdpa"), (LEFT, "eager")])
def test_a_loss_on_the_padding(always_surprised, reentrant, rows, attention):
    check(two_layers(reentrant, attn_implementation=attention), rows, unmasked, KEPT, REACHES)


@pytest.mark.parametrize(("script", "mode"), [(masked_hidden, BACKWARD), (unmasked, KEPT)])
def test_with_replay_selected_only_the_needed_tokens_are_checkpointed(always_surprised, monkeypatch, script, mode):
    lengths, run = [], backward.checkpoint
    monkeypatch.setattr(backward, "checkpoint", lambda *a, **k: lengths.append(a[1].shape[1]) or run(*a, **k))
    check(two_layers(False).model, LEFT, script, mode, kernels=f"{KERNELS},replay")
    assert lengths[:2] == [16, 16]


def test_layers_expect_such_a_gradient_for_a_while(monkeypatch):
    monkeypatch.setattr(backward, "EXPECTING_CALLS", 2)
    model = small()
    activate_afresh(KERNELS)
    for script, mode in [
        (own_loss, BACKWARD),
        (unmasked, KEPT),
        (own_loss, KEPT),
        (own_loss, KEPT),
        (own_loss, BACKWARD),
    ]:
        with expecting(mode):
            step(model, padded(), script)


@pytest.mark.parametrize(("family", "floats_a_token"), [("gpt2", 64), ("llama", 64 + 32)])
def test_a_checkpointed_layer_saves_only_its_inputs(family, floats_a_token):
    """Its inputs are the hidden states, and any rotary tables."""

    def saved_bytes(layers):
        model, storages = small(family, num_hidden_layers=layers, use_cache=False).train(), {}
        model.gradient_checkpointing_enable({"use_reentrant": False})

        def pack(x):
            if type(x) is torch.Tensor and x.is_floating_point():
                storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x

        with expecting(BACKWARD), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            own_loss(model, padded())
        return sum(storage.nbytes() for storage in storages.values())

    activate_afresh(f"{KERNELS},replay")
    assert saved_bytes(3) - saved_bytes(2) <= padded()["input_ids"].numel() * floats_a_token * 4


@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_a_reentrant_checkpoints_call_is_counted_when_backward_skips_its_padding(rate):
    activate_afresh(KERNELS)
    step(two_layers(True, attention_dropout=rate).train(), padded(), with_logits)
    (entry,) = [entry for entry in unpad_entries() if entry.tokens]
    assert (entry.kernel_calls, entry.stock_calls) == (1, 0) and "no backward pass" not in entry.reason


@checkpointed
@pytest.mark.parametrize("script", [with_logits, trainers_loss])
def test_a_step_uses_nothing_that_transformers_has_deprecated(reentrant, script, recwarn):
    activate_afresh(KERNELS)
    model = two_layers(reentrant).train()
    recwarn.clear()
    step(model, padded(), script)
    assert any(entry.kernel_calls for entry in unpad_entries())
    assert not [str(each.message) for each in recwarn if issubclass(each.category, FutureWarning)]


@pytest.mark.parametrize(("script", "reason"), [(with_logits, "gets its padded"), (trainers_loss, "labels are cut")])
def test_labels_that_are_cut_to_the_kept_logits(script, reason):
    def cut(batch):
        return batch | {"labels": batch["labels"][:, -6:].contiguous(), "logits_to_keep": 6}

    check(small(), script=script, reason=reason, change=cut)
    assert "dry run" not in reasons()


def test_a_kept_loss_holds_no_gradients_under_reentrant_checkpointing():
    model = two_layers(True)
    activate_afresh(KERNELS)
    with expecting(BACKWARD), new_tensors() as alive:
        loss = own_loss(model, padded())["loss"]
        loss.backward()
        gc.collect()  # Triton's interpreter leaves cycles.
        assert not [x for x in alive() if x.shape == (3, 8, 64)]


def test_only_the_last_layer_waits_for_the_gpu(monkeypatch):
    model, tests, is_any = small(num_hidden_layers=3, use_cache=True), [], torch.Tensor.any
    activate_afresh(KERNELS)
    loss = own_loss(model, padded())["loss"]
    monkeypatch.setattr(torch.Tensor, "any", lambda x: tests.append(x.shape) or is_any(x))
    loss.backward()
    assert tests == [(1, 8, 64)]


@checkpointed
@pytest.mark.parametrize("is_masked", [True, False])
def test_a_loss_on_an_earlier_layers_hidden_states(always_surprised, reentrant, is_masked):
    def script(model, batch):
        outputs = model(**batch, output_hidden_states=True)
        mask = batch["attention_mask"][..., None] if is_masked else 1
        return {
            "loss": outputs.loss + weighted(outputs.hidden_states[1] * mask),
            "all": torch.cat(outputs.hidden_states),
        }

    model = two_layers(reentrant)
    if reentrant and "__call__" in vars(type(model.model.layers[0]).__mro__[1]):
        pytest.skip("this transformers collects hidden states inside the checkpoint, without gradients")
    check(model, script=script, mode=BACKWARD if is_masked else KEPT)


@pytest.mark.parametrize("edit", [lambda grad: grad.add_(1e-3), lambda grad: grad.data.add_(1e-3)])
def test_a_hook_that_adds_to_a_layers_gradient(always_surprised, edit):
    def script(model, batch):
        outputs = model(**batch, output_hidden_states=True)
        outputs.hidden_states[1].register_hook(edit)
        return {"loss": outputs.loss}

    check(two_layers(), script=script, mode=KEPT)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("is_masked", [True, False])
def test_going_on_from_the_cache(always_surprised, window, is_masked):
    def script(model, batch):
        outputs = model(**batch)
        keys, mask = cache_of(outputs).layers[1].keys, F.pad(batch["attention_mask"], (0, 1), value=1)
        cache = {"attention_mask": mask if is_masked else None, "past_key_values": cache_of(outputs)}
        return {"loss": outputs.loss + weighted(model(batch["input_ids"][:, :1], **cache).logits), "keys": keys}

    model = two_layers(None, "mistral", use_cache=True, sliding_window=window)
    check(model, script=script, mode=BACKWARD if is_masked else KEPT)


@pytest.mark.parametrize("script", [own_loss, unmasked])
def test_the_cache_gets_attentions_gradient(always_surprised, script):
    def watching(model, batch):
        outputs = model(**batch, output_hidden_states=True)
        loss = outputs.loss if script is own_loss else weighted(outputs.hidden_states[-1])
        layer = cache_of(outputs).layers[0]
        found = torch.autograd.grad(loss, (layer.keys, layer.values), retain_graph=True)
        return {"loss": loss, "of the cache": torch.cat(found)}

    check(small(use_cache=True), script=watching, mode=BACKWARD if script is own_loss else KEPT)


def test_router_logits_get_the_layers_own_gradient():
    def script(model, batch):
        outputs = model(**batch, output_router_logits=True)
        (found,) = torch.autograd.grad(outputs.loss, outputs.router_logits[0], retain_graph=True)
        return {"loss": outputs.loss + weighted(outputs.router_logits[0]), "their gradient": found}

    check(two_layers(None, "mixtral"), script=script, mode=KEPT, reason="router logits")


def test_a_gradient_can_be_saved_and_loaded(tmp_path):
    model, batch = small(), padded()
    embedded = model.get_input_embeddings()(batch.pop("input_ids"))
    activate_afresh(KERNELS)
    with expecting(BACKWARD):
        (grad,) = torch.autograd.grad(own_loss(model, batch | {"inputs_embeds": embedded})["loss"], embedded)
    torch.save(grad, tmp_path / "gradient.pt")
    assert torch.equal(torch.load(tmp_path / "gradient.pt"), grad)


@contextlib.contextmanager
def _hooked(model):
    with model.model.layers[0].mlp.register_forward_hook(lambda _, args, result: 2 * result):
        yield


@contextlib.contextmanager
def _eager(model):
    model.set_attn_implementation("eager")
    yield
    model.set_attn_implementation("sdpa")


@contextlib.contextmanager
def _with_other_weights(model):
    """Replaces a matmul's weights. In stock, its backward pass reads the old ones."""
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data, old = 2 * weight.data, weight.data
    yield
    weight.data = old


@pytest.mark.parametrize("change", [_hooked, _eager, _with_other_weights, lambda _: FlopCounterMode(display=False)])
def test_a_change_between_forward_and_a_backward_that_reaches_the_padding(always_surprised, change):
    def script(model, batch):
        loss = unmasked(model, batch)["loss"]
        with change(model):
            loss.backward()
        return {"loss": loss.detach()}

    check(small(attn_implementation="sdpa"), script=script, mode=KEPT, reason=REACHES)


def test_an_update_before_a_backward_that_reaches_the_padding_is_an_error():
    """Stock would have saved a cast of the old weight, and the padding cannot be computed again from the new one."""
    model = small()
    activate_afresh(KERNELS)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = unmasked(model, padded())["loss"]
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="Change them after backward"):
        loss.backward()


def test_deactivating_before_a_backward_that_reaches_the_padding_is_an_error():
    activate_afresh(KERNELS)
    loss = unmasked(small(), padded())["loss"]
    la.deactivate()
    with pytest.raises(RuntimeError, match="Switch them after backward"):
        loss.backward()


def test_a_second_derivative_through_a_gradient_of_zero(always_surprised):
    """`torch.autograd.functional.jvp` relies on this."""

    def script(body, batch):
        embedded = body.embed_tokens(batch["input_ids"]).detach().requires_grad_()
        hidden = body(inputs_embeds=embedded, attention_mask=batch["attention_mask"])[0]
        zeros = torch.zeros_like(hidden, requires_grad=True)
        (grad,) = torch.autograd.grad(hidden, embedded, zeros, create_graph=True)
        return {"loss": torch.zeros(()), "product": torch.autograd.grad(weighted(grad), zeros)[0]}

    check(small(attn_implementation="eager").model, script=script, mode=KEPT)


def test_a_parameters_hooks_are_called_once(always_surprised):
    def script(model, batch):
        seen, weight = [], model.model.layers[0].mlp.up_proj.weight
        with weight.register_hook(lambda grad: seen.append(grad) or 2 * grad):
            unmasked(model, batch)["loss"].backward()
        return {"loss": torch.zeros(()), "seen": torch.cat(seen)}

    check(small(), script=script, mode=KEPT)


def test_an_adapter_that_is_switched_off_before_backward(always_surprised):
    import peft

    def script(model, batch):
        loss = weighted(model(**inputs(batch)).logits)
        layers = [module for module in model.modules() if hasattr(module, "lora_A")]
        for layer in layers:
            layer._disable_adapters, layer.scaling["default"] = True, 0.0
        loss.backward()
        for layer in layers:
            layer._disable_adapters, layer.scaling["default"] = False, 1.0
        return {"loss": loss.detach()}

    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    check(peft.get_peft_model(small(), config), script=script, mode=KEPT)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_there_is_nothing_to_skip(mode):
    check(small().model, script=mode()(masked_hidden), mode=KEPT, reason="no backward pass")


def test_generates_first_pass_keeps_its_padding():
    activate_afresh(KERNELS)
    with expecting(KEPT):
        small().eval().generate(**inputs(padded(LEFT)), max_new_tokens=2)


@pytest.mark.parametrize(("reentrant", "mode"), [(False, KEPT), (True, BACKWARD)])
def test_a_model_that_is_checkpointed_whole(reentrant, mode):
    def script(body, batch):
        def run(embedded):
            return body(inputs_embeds=embedded, attention_mask=batch["attention_mask"], use_cache=False)[0]

        hidden = checkpoint(run, body.embed_tokens(batch["input_ids"]), use_reentrant=reentrant)
        return {"loss": weighted(hidden * batch["attention_mask"][..., None])}

    check(small().model, script=script, mode=mode)


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_layers_in_one_checkpoint(always_surprised, reentrant):
    """The second layer's recomputation needs the first one's padded positions."""

    def script(model, batch):
        first, second = layers = model.model.layers

        class Both(torch.nn.Module):
            def forward(self, hidden, **named):
                return checkpoint(lambda x: second(first(x, **named), **named), hidden, use_reentrant=reentrant)

        model.model.layers = torch.nn.ModuleList([Both()])
        results = unmasked(model, batch)
        model.model.layers = layers
        return results

    check(two_layers(use_cache=False), script=script, mode=KEPT, reason=REACHES)


def dropping(reentrant=None, auto_class=AutoModel):
    return two_layers(reentrant, "bert", auto_class, hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)


def seeded(model, script, with_gradients=True):
    torch.manual_seed(1)
    with torch.set_grad_enabled(with_gradients):
        return step(model, padded(), script) | {"next draw": torch.rand((), device=model.device)}


def assert_close(ours, expected):
    for name, value in expected.items():
        if value is not None:
            torch.testing.assert_close(ours[name], value, rtol=1e-3, atol=1e-4, msg=name)


@checkpointed
def test_gradient_caching_draws_the_same_dropout_twice(reentrant):
    model = dropping(reentrant)
    activate_afresh(KERNELS)
    first = seeded(model, masked_hidden, with_gradients=False)
    with expecting(BACKWARD):
        assert_close(seeded(model, masked_hidden), first)
    assert not torch.allclose(step(model, padded(), masked_hidden)["hidden states"], first["hidden states"])


@checkpointed
def test_dropout_is_the_same_whether_or_not_a_gradient_on_the_padding_was_expected(reentrant):
    """The second run differentiates the very operations that gave its values, so the first must have repeated them."""
    model = dropping(reentrant)
    activate_afresh(KERNELS)
    assert_close(seeded(model, unmasked), seeded(model, unmasked))


@checkpointed
def test_dropout_is_the_same_in_both_ways_of_skipping(reentrant):
    model, results = dropping(reentrant, AutoModelForMaskedLM), []
    activate_afresh(KERNELS)
    for mode, script in MODES.items():
        with expecting(mode):
            results.append(seeded(model, script))
    assert_close(*reversed(results))


def test_dropout_in_a_reentrant_checkpoint_whose_mask_is_offloaded():
    def offloaded(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: torch.empty(x.shape).to(x).copy_(x), lambda x: x):
            return script(model, batch)

    activate_afresh(KERNELS)
    for script in MODES.values():
        model = dropping(True, AutoModelForMaskedLM)
        assert_close(seeded(model, offloaded), seeded(copy.deepcopy(model), script))


@pytest.mark.parametrize("mode", MODES)
def test_a_kept_loss_holds_nothing_of_its_batch(monkeypatch, mode):
    made, create = [], Padding.__init__
    monkeypatch.setattr(Padding, "__init__", lambda self, *args: made.append(weakref.ref(self)) or create(self, *args))
    activate_afresh(WITH_LOSSES)
    loss = MODES[mode](two_layers(use_cache=False), padded())["loss"]
    loss.backward()
    gc.collect()
    assert made and not any(reference() for reference in made)


def test_a_frozen_layer_has_no_backward_to_skip():
    model = two_layers()
    for part in (model.model.embed_tokens, model.model.layers[0]):
        part.requires_grad_(False)
    activate_afresh(KERNELS)
    assert_stocks(model)
