"""Whatever a script does between two replays, or between forward and backward, it gets eager's result."""

import concurrent.futures
import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import liger_autopatch as la
from tests.graphs.harness import (
    LIGHT,
    assert_like_eager,
    dense,
    gradients,
    model_of,
    reasons,
    replays,
    step,
    warm_up,
)
from tests.habits.harness import noise_like, offloading, with_lora
from tests.support.activation import activate_afresh, deterministic
from tests.support.compare import DEVICE

CHECKPOINTING = pytest.mark.parametrize("checkpointing", [None, False], ids=["kept", "checkpointed"])


def layer_of(model):
    return model.model.layers[0]


def swap_data(model):
    for weight in model.parameters():
        weight.data = weight.data * 1.5


def edit_in_place(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.5)


def load_state(model, **options):
    model.load_state_dict({name: value * 1.5 for name, value in model.state_dict().items()}, **options)


def replace_child(model):
    layer_of(model).mlp = copy.deepcopy(layer_of(model).mlp)
    edit_in_place(layer_of(model).mlp)


def transpose_memory(model):
    weight = layer_of(model).self_attn.o_proj.weight
    weight.data = weight.data.as_strided(weight.shape, (1, len(weight)))


def detach_input(model):
    layer_of(model).register_forward_pre_hook(lambda layer, args: (args[0].detach(), *args[1:]))


# Each change comes with the number of replays in the step after it.
CHANGES = {
    "a hook inside": (lambda model: layer_of(model).mlp.register_forward_hook(lambda m, x, y: y * 2), 0),
    "a hook on the layer": (lambda model: layer_of(model).register_forward_hook(lambda m, x, y: y * 2), 1),
    "a gradient hook": (lambda model: layer_of(model).mlp.up_proj.weight.register_hook(lambda grad: grad * 2), 1),
    "an attribute": (lambda model: setattr(layer_of(model).self_attn, "scaling", 3.0), 0),
    "eval": (lambda model: model.eval(), 0),
    "a frozen layer": (lambda model: layer_of(model).requires_grad_(False), 0),
    "a frozen weight": (lambda model: layer_of(model).mlp.up_proj.requires_grad_(False), 0),
    "an input with no gradient": (detach_input, 0),
    "other data": (swap_data, 0),
    "other strides": (transpose_memory, 0),
    "an edit in place": (edit_in_place, 1),
    "load_state_dict": (load_state, 1),
    "load_state_dict by assigning": (lambda model: load_state(model, assign=True), 0),
    "another child": (replace_child, 0),
    "to": (lambda model: model.to(torch.bfloat16), 0),
}


@CHECKPOINTING
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_replays(name, checkpointing):
    change, replayed = CHANGES[name]

    def script(model):
        warm_up(model)
        old = [weight.data for weight in model.parameters()]  # This keeps new weights from getting old addresses.
        change(model)
        return step(model, dense(9, 5)), len(old)

    assert_like_eager(script, model_of(checkpointing=checkpointing), 1 + replayed)


def test_a_changed_layer_is_captured_again_and_its_old_graphs_serve_when_it_changes_back():
    def script(model):
        found = warm_up(model)
        for scaling in (3.0, 3.0, layer_of(model).self_attn.scaling):
            layer_of(model).self_attn.scaling = scaling
            found.append(step(model, dense(9)))
        return found

    assert_like_eager(script, model_of(), 3)


@CHECKPOINTING
def test_a_reference_pass_with_the_adapters_disabled(checkpointing):
    def switch(model, enabled):
        for module in model.modules():
            if hasattr(module, "lora_A"):
                module.enable_adapters(enabled)

    def script(model):
        found = []
        for seed in range(4):
            loss = model(**dense(seed=seed)).loss
            switch(model, False)
            with torch.no_grad():
                reference = model(**dense(seed=seed)).loss
            switch(model, True)
            (loss - reference).square().backward()
            found.append((loss.detach(), reference))
        return found, gradients(model)

    assert_like_eager(script, with_lora(model_of(checkpointing=checkpointing), lora_dropout=0.2), 4, tolerance=2e-4)


@CHECKPOINTING
def test_a_second_forward_of_another_size_before_backward(checkpointing):
    def script(model):
        for seed in range(3):
            model.zero_grad()
            first, second = model(**dense(5 + seed, seed)).loss, model(**dense(20 - seed, seed)).loss
            first.backward()
            second.backward()
        return gradients(model)

    model = with_lora(model_of(layers=2, checkpointing=checkpointing), lora_dropout=0.2)
    assert_like_eager(script, model, 8)


@CHECKPOINTING
def test_no_tensor_that_the_script_keeps_is_a_graphs_buffer(checkpointing):
    def script(model):
        kept = []
        layer_of(model).register_forward_hook(lambda layer, args, result: kept.append(result))
        for seed in range(5):
            loss = model(**dense(16, seed)).loss
            kept[-1:] = kept[-1], torch.autograd.grad(loss, [kept[-1], *layer_of(model).parameters()])
        return kept

    assert_like_eager(script, model_of(layers=2, checkpointing=checkpointing), 6)


@CHECKPOINTING
def test_other_data_between_forward_and_backward(checkpointing):
    def script(model):
        warm_up(model)
        loss = model(**dense(9)).loss
        swap_data(model)
        loss.backward()
        return gradients(model)

    assert_like_eager(script, model_of(checkpointing=checkpointing), 2)


def test_an_input_is_not_kept_and_may_be_edited_before_backward():
    def script(model):
        given = []
        model.model.layers[1].register_forward_pre_hook(lambda layer, args: given.append(args[0]))
        warm_up(model)
        given.clear()
        loss = model(**dense(9)).loss
        given[0].data.zero_()
        reference = weakref.ref(given.pop())
        is_freed = reference() is None
        loss.backward()
        return gradients(model), is_freed

    assert_like_eager(script, model_of(layers=2).bfloat16(), 4, f"{LIGHT},rms_norm", tolerance=2**-5)


def test_an_edit_of_a_saved_weight_raises_as_in_stock():
    activate_afresh(LIGHT)
    warm_up(model := model_of())
    loss = model(**dense()).loss
    edit_in_place(layer_of(model).mlp)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert replays() == 2


@CHECKPOINTING
def test_two_backward_passes(checkpointing):
    def script(model):
        warm_up(model)
        loss = model(**dense(9)).loss
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return gradients(model)

    assert_like_eager(script, with_lora(model_of(checkpointing=checkpointing), lora_dropout=0.2), 2)


@CHECKPOINTING
def test_a_second_derivative(checkpointing):
    def script(model):
        warm_up(model)
        weights = list(layer_of(model).parameters())
        grads = torch.autograd.grad(model(**dense()).loss, weights, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return gradients(model)

    assert_like_eager(script, model_of(checkpointing=checkpointing, attn_implementation="eager"), 2)


SETTINGS = {
    "eval": lambda model: model.eval(),
    "adapters off": lambda model: [x.enable_adapters(False) for x in model.modules() if hasattr(x, "lora_A")],
    "an adapter's scale": lambda model: layer_of(model).mlp.up_proj.set_scale("default", 0.0),
    "an attribute": lambda model: setattr(layer_of(model).self_attn, "scaling", 3.0),
    "a hook": lambda model: layer_of(model).mlp.register_forward_hook(lambda m, x, y: y * 2),
}


@pytest.mark.parametrize("through", ["a second derivative", "the cache"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_backward_pass_that_runs_the_layer_again_has_the_settings_of_its_forward(name, through):
    def script(model):
        warm_up(model)
        embedded = model.get_input_embeddings()(dense(9)["input_ids"]).requires_grad_()
        for _ in range(3):
            outputs = model(inputs_embeds=embedded, labels=dense(9)["labels"])
        SETTINGS[name](model)
        if through == "the cache":
            extra = (outputs.get("cache") or outputs["past_key_values"]).layers[0].values
        else:
            (extra,) = torch.autograd.grad(outputs.loss, embedded, create_graph=True)
        (outputs.loss + extra.square().sum()).backward()
        return embedded.grad, gradients(model)

    model = with_lora(model_of(attn_implementation="eager", use_cache=True), lora_dropout=0.2)
    assert_like_eager(script, model, 3)


def test_a_second_derivative_has_the_sdpa_backend_of_its_forward():
    def script(model):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            warm_up(model)
            loss = model(**dense()).loss
        (grad,) = torch.autograd.grad(loss, layer_of(model).self_attn.q_proj.weight, create_graph=True)
        grad.square().sum().backward()
        return gradients(model), torch.backends.cuda.flash_sdp_enabled()

    assert_like_eager(script, model_of(), 2)


def test_a_capture_does_not_keep_weights_that_have_been_replaced():
    activate_afresh(LIGHT)
    warm_up(model := model_of())
    old = [weakref.ref(weight) for weight in layer_of(model).parameters()]
    load_state(model, assign=True)
    gc.collect()
    assert replays() == 1 and not any(weight() is not None for weight in old)


@CHECKPOINTING
def test_deactivating_between_forward_and_backward(checkpointing):
    def script(model):
        warm_up(model)
        loss = model(**dense(9)).loss
        la.deactivate()
        loss.backward()
        return gradients(model)

    assert_like_eager(script, model_of(checkpointing=checkpointing), 2, "replay,layer_norm")


@pytest.mark.parametrize("loses_graphs", [False, True])
def test_a_region_that_holds_more_than_the_layer_is_recomputed(loses_graphs):
    def with_more(forward, hidden):
        return checkpoint(lambda hidden: forward(hidden).tanh(), hidden, use_reentrant=False)

    def script(model):
        layer_of(model)._gradient_checkpointing_func = with_more
        for seed in range(4):
            loss = model(**dense(7 + seed, seed)).loss
            if loses_graphs and seed == 3:
                la.activate(la.report().selected)
            loss.backward()
        return gradients(model)

    model = with_lora(model_of(checkpointing=False), lora_dropout=0.2)
    assert_like_eager(script, model, 3 if loses_graphs else 4)


def test_a_checkpoint_of_the_scripts_own_stays_eager():
    def script(model):
        for seed in range(4):
            hidden = checkpoint(model.model, dense(seed=seed)["input_ids"], use_reentrant=False).last_hidden_state
            (hidden * noise_like(hidden)).sum().backward()
        return gradients(model)

    assert_like_eager(script, model_of(), 0)
    assert "checkpointed by other code" in reasons()


@CHECKPOINTING
def test_an_exception_in_the_middle_of_a_step(checkpointing):
    def interrupt(*_):
        raise KeyboardInterrupt

    def script(model):
        with model.model.layers[1].register_forward_pre_hook(lambda *_: None):
            warm_up(model)
        with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            step(model, dense(9))
        return step(model, dense(11))

    assert_like_eager(script, model_of(layers=2, checkpointing=checkpointing), 5)


def test_a_batch_that_is_not_finite_leaves_no_trace():
    def script(model):
        warm_up(model)
        embeddings = torch.full((2, 16, model.config.hidden_size), torch.nan, device=DEVICE, requires_grad=True)
        model(**dense(16) | {"input_ids": None}, inputs_embeds=embeddings).loss.backward()
        return step(model, dense(5))

    assert_like_eager(script, model_of(), 3)


def test_two_threads_share_a_model():
    def of_batch(model, seed):
        return torch.autograd.grad(model(**dense(5 + seed, seed)).loss, list(model.parameters()))

    def script(model):
        warm_up(model)
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            return list(threads.map(of_batch, [model] * 6, range(6)))

    assert_like_eager(script, model_of(), 7, "replay")


def test_a_table_that_changes_without_a_trace_is_read_again():
    def script(model):
        hidden = noise_like(torch.empty(2, 7, model.config.hidden_size, device=DEVICE))
        tables, found = model.model.rotary_emb(hidden, torch.arange(7, device=DEVICE)[None]), []
        for _ in range(5):
            tables[0].data.mul_(0.5)
            found.append(layer_of(model)(hidden * 8, position_embeddings=tables))
        return found

    assert_like_eager(script, model_of(), 3)


def test_embeddings_that_change_without_a_trace_between_two_kinds_of_pass():
    def script(model):
        embeddings, found = noise_like(torch.empty(2, 7, model.config.hidden_size, device=DEVICE)).requires_grad_(), []
        for _ in range(4):
            model(inputs_embeds=embeddings, labels=dense()["labels"]).loss.backward()
            embeddings.data.add_(embeddings.grad)
            with torch.no_grad():
                found.append(model(inputs_embeds=embeddings, labels=dense()["labels"]).loss)
        return found

    assert_like_eager(script, model_of(), 4)


SURROUNDINGS = {
    "saved tensors go to hooks": offloading,
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "deterministic algorithms": deterministic,
    "traced": lambda: FlopCounterMode(display=False),
    "recurred": lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
}


@CHECKPOINTING
@pytest.mark.parametrize("reason", SURROUNDINGS)
def test_surroundings_that_make_a_call_eager(reason, checkpointing):
    def script(model):
        warm_up(model)
        with SURROUNDINGS[reason]():
            return step(model, dense(9))

    assert_like_eager(script, model_of(checkpointing=checkpointing), 1)
    assert reason in reasons()


def test_another_stream(device, monkeypatch):
    def script(model):
        warm_up(model)
        with monkeypatch.context() as patches, contextlib.ExitStack() as stack:
            if DEVICE.type == "cuda":
                stack.callback(torch.cuda.synchronize)
                torch.cuda.synchronize()
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            else:
                patches.setattr(device, "stream", lambda: 1)
            return step(model, dense(9))

    assert_like_eager(script, model_of(), 1)
    assert "another stream" in reasons()


def test_a_block_without_kernels_costs_no_graph():
    def script(model):
        warm_up(model)
        with la.disabled():
            step(model, dense(8))
        return step(model, dense(9))

    assert_like_eager(script, model_of(), 2)
