"""A script that uses padded positions keeps them, and one that starts to later is told."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import liger_autopatch as la
from liger_autopatch.unpadding import watch as watching
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, pooled_differences
from tests.support.reference import fp64_tolerated, precise_copy
from tests.unpad.harness import (
    KERNELS,
    LEFT,
    WITH_LOSSES,
    assert_stocks,
    check,
    inputs,
    masked_hidden,
    noise_like,
    own_loss,
    padded,
    reasons,
    skips,
    small,
    step,
    watch,
)

with_and_without_fused_losses = pytest.mark.parametrize("kernels", [KERNELS, WITH_LOSSES], ids=["plain", "deferred"])


def written_loss(model, batch, targets="labels"):
    logits = model(**inputs(batch)).logits[:, :-1]
    return {"loss": F.cross_entropy(logits.flatten(0, 1), batch[targets][:, 1:].flatten())}


def unmasked_mean(body, batch):
    pooled = body(**inputs(batch)).last_hidden_state.mean(1)
    return {"loss": (pooled * noise_like(pooled)).sum()}


def with_all_logits(model, batch):
    outputs = model(**batch)
    return {"loss": outputs.loss, "logits": outputs.logits.detach().sin()}


def cache_of(outputs):
    return outputs.get("cache") or outputs["past_key_values"]


def continued(model, batch):
    """One more token for each row, after the cache of the first call."""
    outputs, mask = model(**batch), F.pad(batch["attention_mask"], (0, 1), value=1)
    more = model(batch["input_ids"][:, :1], attention_mask=mask, past_key_values=cache_of(outputs)).logits + 0
    return {"loss": outputs.loss + (more * noise_like(more)).sum()}


@with_and_without_fused_losses
def test_a_loss_in_the_script(kernels):
    check(small(), script=written_loss, kernels=kernels)


@pytest.mark.parametrize("statistic", [lambda z: z.abs().mean(), lambda z: z.topk(2).values, lambda z: z[..., 3] * 1])
def test_a_statistic_of_the_logits_that_is_only_logged(statistic):
    def script(model, batch):
        outputs = model(**batch)
        return {"loss": outputs.loss, "statistic": statistic(outputs.logits).detach()}

    check(small(), script=script, kernels=WITH_LOSSES, kept="the script reads the full logits")


def test_a_loss_in_chunks_is_judged_by_its_gradient():
    def script(model, batch):
        logits = model(**inputs(batch)).logits
        return {"loss": (logits.abs() * batch["attention_mask"][..., None]).mean()}

    check(small(), script=script, kernels=WITH_LOSSES)


def test_a_loss_that_ignores_the_mask():
    def script(model, batch):
        return written_loss(model, batch, "input_ids")

    check(small(), script=script, kernels=WITH_LOSSES, kept="a gradient reaches its padded positions")


def test_a_pooled_embedding_that_ignores_the_mask():
    check(small().model, script=unmasked_mean, kept="a gradient reaches its padded positions")


def test_the_first_left_padded_batch_is_watched_too():
    def left_padded(seed):
        batch = padded(LEFT, seed)
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    model = small()
    watch(model, padded(), written_loss)
    assert_stocks(model, left_padded, written_loss, kept="a gradient reaches its padded positions")


@pytest.mark.parametrize("scale", [0.0, None], ids=["zero gradient", "no backward"])
def test_a_step_without_evidence_does_not_count(scale):
    def script(body, batch):
        loss = unmasked_mean(body, batch)["loss"]
        return {"loss": loss.detach() if scale is None else scale * loss}

    watch(small().model, padded(), script, steps=4)


def test_several_calls_before_one_backward_are_one_step():
    def script(body, batch):
        return {"loss": sum(masked_hidden(body, batch)["loss"] for _ in range(2))}

    check(small().model, script=script)


@with_and_without_fused_losses
def test_reading_the_logits(kernels):
    check(small(), script=with_all_logits, kernels=kernels, kept="reads the full logits")


def test_watched_logits_can_be_printed_pickled_and_copied():
    model = small()
    activate_afresh(KERNELS)
    logits = model(**padded()).logits
    assert logits.shape == logits.float().shape and "reads" not in reasons()
    for again in (pickle.loads(pickle.dumps(logits)), copy.deepcopy(logits.detach())):
        assert type(again) is torch.Tensor and torch.equal(again, logits)
    assert repr(logits).startswith("tensor(") and "reads the full logits" in reasons()


@pytest.mark.parametrize("name", ["hidden_states", "attentions"])
def test_asking_for_the_layers_outputs(name):
    def script(model, batch):
        outputs = model(**batch, **{f"output_{name}": True})
        return {"loss": outputs.loss, name: outputs[name][0]}

    model = small(attn_implementation="eager")
    watch(model, padded())
    assert_stocks(model, script=script, kept=f"asks for its {name.replace('_', ' ')}")


def test_a_hook_inside_sees_the_batchs_shape_for_as_long_as_it_is_there():
    model, shapes = small(), []
    watch(model, padded())
    with model.model.layers[0].mlp.register_forward_hook(lambda _, args, y: shapes.append(y.shape[:2])):
        step(model, padded())
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        step(model, padded())
    assert shapes == [(3, 8)] and not skips() and "a hook on its LlamaMLP" in reasons() and "global" in reasons()
    assert_stocks(model)


def test_using_the_cache():
    check(small(), script=continued, kept="uses the KV cache")


@pytest.mark.parametrize("window", [None, 4])
def test_a_cache_that_is_first_used_later_is_right_at_the_real_positions(window, capsys):
    model = small("mistral", sliding_window=window)
    watch(model, padded(LEFT))
    with la.disabled():
        stock = step(model, padded(LEFT), continued)
        with fp64_tolerated():
            precise = step(precise_copy(model), padded(LEFT), continued)
    assert not pooled_differences([(step(model, padded(LEFT), continued), stock, precise)])
    assert skips() == 1 and "uses the KV cache" in capsys.readouterr().err


@pytest.mark.parametrize("at_once", [True, False], ids=["in backward", "at the next call"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_gradient_that_reaches_a_skipped_position(strict, at_once, monkeypatch, capsys):
    monkeypatch.setenv("LIGER_STRICT", str(int(strict)))
    monkeypatch.setattr(watching, "READ_AT_ONCE", (DEVICE.type,) * at_once)
    body = small().model
    watch(body, padded(), masked_hidden)
    step(body, padded(), masked_hidden)
    if strict:
        with pytest.raises(RuntimeError, match=r"reached a skipped position.*-unpad"):
            for _ in range(1 if at_once else 2):
                step(body, padded(), unmasked_mean)
    else:
        step(body, padded(), unmasked_mean)
    assert_stocks(body, script=unmasked_mean, kept="a gradient reached a skipped position")
    assert skips() == 2 and capsys.readouterr().err.count("were not stock's") == 1


@pytest.mark.slow
def test_a_script_that_first_reads_the_logits_after_hundreds_of_steps(capsys):
    model = small()
    watch(model, padded(), kernels=WITH_LOSSES)
    for _ in range(200):
        step(model, padded(("1110", "1100")))
    step(model, padded(), with_all_logits)
    assert skips() == 201 and "comes from zeros at the skipped ones" in capsys.readouterr().err
    assert_stocks(model, script=with_all_logits, kept="reads the full logits")


def test_zeros_that_the_script_divides_by_are_reported(capsys):
    def script(body, batch):
        hidden = body(**inputs(batch)).last_hidden_state
        return {"loss": (hidden / hidden.norm(dim=-1, keepdim=True) * batch["attention_mask"][..., None]).sum()}

    body = small().model
    watch(body, padded(), script)
    step(body, padded(), script)
    step(body, padded(), script)  # on a GPU, a gradient is judged in the next call's wait
    assert "reached a skipped position" in capsys.readouterr().err


def test_an_overflow_in_fp16_is_no_evidence():
    def overflowing(body, batch):
        return {"loss": masked_hidden(body, batch)["loss"] * torch.inf}

    body = small(dtype=torch.float16).model
    watch(body, padded(), masked_hidden)
    step(body, padded(), overflowing)
    step(body, padded(), masked_hidden)
    assert skips() == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_by_the_models_own_loss(mode):
    check(small().eval(), script=mode()(own_loss), kernels=WITH_LOSSES)


@pytest.mark.parametrize("add", [torch.add, torch.Tensor.add_])
def test_evaluation_by_a_loss_with_a_term_for_every_position(add):
    model = small().eval()
    token_loss = model.loss_function
    model.loss_function = lambda logits, **given: add(token_loss(logits, **given), logits.logsumexp(-1).mean())
    check(model, script=torch.no_grad()(own_loss), kernels=WITH_LOSSES, kept="whether the model's loss uses")


def test_evaluation_that_reads_the_logits_keeps_only_its_own_padding():
    model = small()
    check(model.eval(), script=torch.no_grad()(with_all_logits), kept="reads the full logits")
    for _ in range(watching.WATCHED_STEPS):
        step(model.train(), padded())
    assert_stocks(model)


def test_any_other_call_without_gradients_keeps_its_padding():
    model = small()
    watch(model, padded(), written_loss)
    assert_stocks(model.eval(), script=torch.no_grad()(written_loss), kept="without gradients")


def test_gradient_caching_draws_the_same_dropout_twice():
    body, batch = small(attention_dropout=0.5).model, padded()
    watch(body, batch, masked_hidden)
    runs = []
    for with_gradients in (False, True):
        torch.manual_seed(1)
        with torch.set_grad_enabled(with_gradients):
            runs.append(masked_hidden(body, batch)["real positions"])
    assert torch.equal(*runs) and not skips() and "draws random numbers" in reasons()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_body_that_is_checkpointed_whole(reentrant):
    def script(body, batch):
        def run(embedded):
            return body(inputs_embeds=embedded, attention_mask=batch["attention_mask"], use_cache=False)[0]

        hidden = checkpoint(run, body.embed_tokens(batch["input_ids"]), use_reentrant=reentrant)
        return {"loss": (hidden * noise_like(hidden) * batch["attention_mask"][..., None]).sum()}

    check(small().model, script=script, kept="checkpointed")


@pytest.mark.parametrize("way", ["grad", "hook", "retained"])
def test_the_gradient_of_the_logits(way):
    def script(model, batch):
        outputs, found = model(**batch), []
        if way == "grad":
            found += torch.autograd.grad(outputs.loss, outputs.logits)
        elif way == "hook":
            outputs.logits.register_hook(found.append)
            outputs.loss.backward()
        else:
            outputs.logits.retain_grad()
            outputs.loss.backward()
            found.append(outputs.logits.grad)
        return {"loss": outputs.loss.detach(), "the logits' gradient": found[0]}

    check(small(), script=script, kept=None if way == "hook" else "reads the full logits")


def test_a_body_that_is_frozen_after_the_watched_steps():
    body = small().model
    watch(body, padded(), masked_hidden)
    assert_stocks(body.requires_grad_(False), script=unmasked_mean, kept="nothing in it is trained")
