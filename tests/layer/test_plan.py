"""Layers of real models get plans, whose steps compute exactly what their Python does."""

import gc
import inspect
import threading
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model

from liger_autopatch.layer import plan as plans_module
from liger_autopatch.layer.plan import LayerPlan, LayerPlans, NoPlan, is_layer
from tests.support.blocks import Layer, hidden
from tests.support.compare import DEVICE
from tests.support.models import IS_STACKED, tiny_batch, tiny_model

FAMILIES = ["llama", "qwen3", "gemma2", "gpt2", "bloom", "mixtral", "mamba2", "bert"]


def layer_calls(model, batch_size=2, length=12, **options):
    """The stock function and the arguments of each layer's call, as a dispatcher is given them."""
    calls = []

    def note(layer, args, kwargs):
        function = inspect.unwrap(type(layer).forward)
        signature = inspect.signature(function)
        if "cache" in signature.parameters and "past_key_values" in kwargs:  # renamed by a decorator
            kwargs = {"cache" if name == "past_key_values" else name: value for name, value in kwargs.items()}
        bound = signature.bind(layer, args[0].detach().requires_grad_(), *args[1:], **kwargs)
        bound.apply_defaults()
        calls.append((function, bound.args, bound.kwargs))

    hooks = [layer.register_forward_pre_hook(note, with_kwargs=True) for layer in model.modules() if is_layer(layer)]
    model(input_ids=tiny_batch(model, batch_size, length)["input_ids"], **{"use_cache": False, **options})
    for hook in hooks:
        hook.remove()
    return calls


def first_layer(model, **options):
    function, args, kwargs = layer_calls(model, **options)[0]
    return LayerPlans(function), args, kwargs


def with_lora(model, **options):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return get_peft_model(model, config).train()


def run_steps(plan, args, kwargs):
    run = plan.start(args, kwargs)
    for node in plan.steps:
        run.step(node)
    return run.result()


def result_and_gradients(compute, args):
    torch.manual_seed(1)
    result = compute()
    output = result if isinstance(result, torch.Tensor) else result[0]
    leaves = [args[1], *(parameter for parameter in args[0].parameters() if parameter.requires_grad)]
    return output, *torch.autograd.grad(output.square().sum(), leaves, materialize_grads=True)


def assert_steps_are_exact(model):
    plans, args, kwargs = first_layer(model)
    plan = plans.find(args, kwargs)
    assert isinstance(plan, LayerPlan), plan
    stock = result_and_gradients(lambda: plans.function(*args, **kwargs), args)
    ours = result_and_gradients(lambda: run_steps(plan, args, kwargs), args)
    tolerance = None if DEVICE.type == "cuda" else 0  # a GPU's backward adds in any order
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_steps_give_the_layers_result_and_gradients(model_type):
    if model_type in ("mixtral", "mamba2"):
        pytest.importorskip("transformers", minversion="5.27")  # before, their loops are in the layer's own code
    assert_steps_are_exact(tiny_model(model_type, keep_dropout=True))


@pytest.mark.parametrize("autocast", [False, True])
def test_lora_with_dropout_has_a_plan(autocast):
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        assert_steps_are_exact(with_lora(tiny_model("llama"), lora_dropout=0.1))


def test_dispatchers_are_seen_through(patched):
    plans, args, kwargs = first_layer(with_lora(tiny_model("qwen3")))
    assert isinstance(plans.find(args, kwargs), LayerPlan)


def test_steps_are_the_layers_own_operations():
    plans, args, kwargs = first_layer(tiny_model("llama"))
    steps = [node for node in plans.find(args, kwargs).steps if node.op not in ("input", "item")]
    assert [node.target if node.op == "call" else node.op for node in steps] == [
        ("input_layernorm",), ("self_attn",), "add", ("post_attention_layernorm",), ("mlp",), "add",
    ]  # fmt: skip
    assert (steps[-1].value.dtype, steps[-1].value.ndim) == (torch.float32, 3)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_attention_is_one_node_of_the_descendant_that_ran_it(implementation):
    model = tiny_model("llama")
    model.set_attn_implementation(implementation)
    plans, args, kwargs = first_layer(model)
    nodes = plans.find(args, kwargs).recording.nodes
    assert [node.owner for node in nodes if node.op == "attention"] == [("self_attn",)]
    assert not [node for node in nodes if node.op == "softmax"]
    assert ("mlp", "down_proj") in [node.owner for node in nodes if node.op == "linear"]


def test_a_run_takes_values_from_the_caller_and_drops_what_is_used_up():
    layer, x = Layer().to(DEVICE), hidden()
    plan = LayerPlans(Layer.forward).find((layer, x), {})
    run = plan.start((layer, x), {})
    run.known[next(node for node in plan.steps if node.target == ("mlp",))] = torch.zeros_like(x)
    for node in plan.steps:
        run.step(node)
    assert list(run.known) == [plan.output]
    assert torch.equal(run.result(), x + layer.attention(layer.first(x)))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_layers_batch_sizes_and_lengths_share_one_recording(model_type):
    model = tiny_model(model_type)
    calls = [call for shape in [(1, 9), (2, 12), (3, 3), (4, 16)] for call in layer_calls(model, *shape)]
    plans = LayerPlans(calls[0][0])
    (plan,) = {plans.find(args, kwargs) for _, args, kwargs in calls}
    assert isinstance(plan, LayerPlan) and plans.recordings == 1


def test_a_count_that_is_only_passed_on_may_change():
    plans, args, kwargs = first_layer(tiny_model("llama"))
    (plan,) = {plans.find(args, {**kwargs, "num_items_in_batch": count}) for count in (20, 31)}
    assert isinstance(plan, LayerPlan)


def test_a_cache_that_holds_earlier_tokens_means_no_plan():
    plans, args, kwargs = first_layer(tiny_model("llama").eval(), use_cache=True)  # the call has filled it since
    assert "holds earlier tokens" in plans.find(args, kwargs).reason


def test_a_hook_on_a_descendant_takes_the_plan_away_until_it_is_removed():
    plans, args, kwargs = first_layer(tiny_model("llama"))
    plan, seen = plans.find(args, kwargs), []
    with args[0].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1)):
        assert plans.find(args, kwargs) == NoPlan("self.mlp.up_proj has a hook")
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.append(1)):
        assert "global hook" in plans.find(args, kwargs).reason
    with args[0].register_forward_hook(lambda *_: seen.append(1)):
        assert plans.find(args, kwargs) is plan
    assert not seen


def _doubled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 2


CHANGES = {
    "an attribute": lambda layer, patch: patch.setattr(layer.self_attn, "scaling", 0.5),
    "what attention reads": lambda layer, patch: patch.setattr(layer.self_attn, "is_causal", False),
    "the configuration": lambda layer, patch: patch.setattr(layer.self_attn.config, "_attn_implementation", "eager"),
    "a training flag": lambda layer, patch: layer.self_attn.eval(),
    "a parameter's dtype": lambda layer, patch: layer.input_layernorm.half(),
    "a child": lambda layer, patch: patch.setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
    "a forward": lambda layer, patch: patch.setattr(type(layer.mlp), "forward", _doubled(type(layer.mlp).forward)),
    "a helper": lambda layer, patch: patch.setattr(inspect.getmodule(type(layer)), "rotate_half", lambda x: -x),
    "rope": lambda layer, patch: patch.setattr(
        inspect.getmodule(type(layer)), "apply_rotary_pos_emb", lambda *a: a[:2]
    ),
    "torch": lambda layer, patch: patch.setattr(torch.nn.functional, "linear", _doubled(torch.nn.functional.linear)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_state_gives_another_plan(change, monkeypatch):
    plans, args, kwargs = first_layer(tiny_model("llama"))
    before = plans.find(args, kwargs)
    CHANGES[change](args[0], monkeypatch)
    after = plans.find(args, kwargs)
    assert isinstance(after, LayerPlan) and after is not before


def test_modes_have_plans_of_their_own():
    plans, args, kwargs = first_layer(tiny_model("llama"))
    found = [plans.find(args, kwargs)]
    for mode in (torch.no_grad, lambda: torch.autocast(DEVICE.type, torch.bfloat16)):
        with mode():
            found.append(plans.find(args, kwargs))
    assert len(set(found)) == 3 and all(isinstance(plan, LayerPlan) for plan in found)
    with torch.device("cpu"):
        assert "torch mode" in plans.find(args, kwargs).reason


def test_switching_adapters_off_gives_another_plan():
    model = with_lora(tiny_model("llama"))
    plans, args, kwargs = first_layer(model)
    plan = plans.find(args, kwargs)
    with model.disable_adapter():
        assert len(plans.find(args, kwargs).recording.nodes) < len(plan.recording.nodes)
    assert plans.find(args, kwargs) is plan


def test_a_users_attention_function_is_watched_like_any_other_code(monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    plans, args, kwargs = first_layer(tiny_model("llama"))
    assert isinstance(plans.find(args, kwargs), LayerPlan)
    stock, seen = ALL_ATTENTION_FUNCTIONS["sdpa"], []

    def attend(*args, **kwargs):
        seen.append(1)
        return stock(*args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    assert plans.find(args, kwargs) == NoPlan("it writes to seen")
    assert not seen


def test_recording_leaves_random_streams_and_state_alone():
    plans, args, kwargs = first_layer(with_lora(tiny_model("gpt2", keep_dropout=True), lora_dropout=0.5))

    def state():
        attributes = [dict(vars(module)) for module in args[0].modules()]
        streams = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        return attributes, [tensor.tolist() for tensor in (*streams, args[1], *args[0].parameters())]

    before = state()
    assert isinstance(plans.find(args, kwargs), LayerPlan)
    assert state() == before


def test_a_plan_does_not_keep_its_layer_alive():
    plans, args, kwargs = first_layer(with_lora(tiny_model("llama")))
    assert isinstance(plans.find(args, kwargs), LayerPlan)
    references = [weakref.ref(value) for value in (args[1], *args[0].modules(), *args[0].parameters())]
    del args, kwargs
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_settings_that_keep_changing_stop_the_recording(monkeypatch):
    monkeypatch.setattr(plans_module, "MOST_RECORDINGS_OF_A_LAYER", 3)
    plans, layer = LayerPlans(Layer.forward), Layer().to(DEVICE)
    for step in range(5):
        layer.first.eps = 1e-6 * (1 + step)
        found = plans.find((layer, hidden()), {})
    assert "keep changing" in found.reason and plans.recordings == 3


def test_threads_share_one_recording():
    plans, args, found = LayerPlans(Layer.forward), (Layer().to(DEVICE), hidden()), []
    threads = [threading.Thread(target=lambda: found.append(plans.find(args, {}))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(found) == 4 and len(set(found)) == plans.recordings == 1


def test_only_repeated_blocks_are_layers():
    model = with_lora(tiny_model("qwen3"))
    assert {type(module).__name__ for module in model.modules() if is_layer(module)} == {"Qwen3DecoderLayer"}
    stack = torch.nn.Sequential(Layer(), Layer())
    assert [module for module in stack.modules() if is_layer(module)] == list(stack)


@pytest.mark.parametrize("is_outermost", [False, True])
def test_a_wrapper_that_asks_whether_it_is_the_outermost(is_outermost):
    def forward(self, x):
        return Layer.forward(self, 2 * x if type(self).forward is forward else x)

    layer = type("Own", (Layer,), {"forward": forward} if is_outermost else {})().to(DEVICE)
    plan = LayerPlans(forward).find((layer, hidden()), {})
    assert (plan.recording.users(plan.recording.inputs[1])[0].op == "mul") == is_outermost


CHANGES_OF_ONE_LAYER = {
    "hook": lambda layer: layer.mlp.up_proj.lora_A["default"].register_forward_hook(lambda *_: None),
    "backward hook": lambda layer: layer.mlp.register_full_backward_pre_hook(lambda *_: None),
    "own forward": lambda layer: setattr(layer.mlp, "forward", layer.mlp.forward),
    "setting": lambda layer: layer.self_attn.q_proj.scaling.update(default=3.0),
    "adapter off": lambda layer: layer.self_attn.v_proj.enable_adapters(False),
    "dtype": lambda layer: layer.input_layernorm.double(),
    "child": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
    "shared child": lambda layer: setattr(layer.mlp, "up_proj", layer.mlp.gate_proj),
    "class": lambda layer: setattr(layer, "__class__", type("Other", (type(layer),), {})),
}


@pytest.mark.parametrize("change", CHANGES_OF_ONE_LAYER)
def test_a_plan_holds_for_several_layers_until_one_of_them_changes(change):
    calls = layer_calls(with_lora(tiny_model("llama", num_hidden_layers=3)))
    (function, args, kwargs), others = calls[0], [args[0] for _, args, _ in calls[1:]]
    plans = LayerPlans(function)
    plan = plans.find(args, kwargs)
    assert plan.holds_for_each(others, args, kwargs)
    CHANGES_OF_ONE_LAYER[change](others[1])
    assert plans.find(args, kwargs) is plan
    assert plan.holds_for_each(others[:1], args, kwargs)
    assert not plan.holds_for_each(others, args, kwargs)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_checking_several_layers_agrees_with_checking_each(family, use_cache):
    if family == "mixtral" and not IS_STACKED:
        pytest.skip("transformers 4 loops over the experts in the layer's own code")
    calls = layer_calls(tiny_model(family), use_cache=use_cache)
    function, args, kwargs = calls[0]
    cache = next((x for x in (*args, *kwargs.values()) if hasattr(x, "layers")), None)
    if cache is not None:
        cache.layers[0].keys = None  # Only the first layer's place is vacant.
    plans = LayerPlans(function)
    if isinstance(plan := plans.find(args, kwargs), NoPlan):
        assert use_cache, plan
        return
    for _, (layer, *_), _ in calls:
        assert plan.holds_for_each([layer], args, kwargs) == plans.holds(plan, (layer, *args[1:]), kwargs)


def test_a_layer_that_alternates_between_plans_is_recorded_once_for_each():
    plans, args, kwargs = first_layer(with_lora(tiny_model("llama")))
    found = {}
    for state in [(True, True), (False, True), (True, True), (False, False), (False, True), (True, True)] * 2:
        args[0].mlp.up_proj.enable_adapters(state[0])
        with torch.set_grad_enabled(state[1]):
            plan = plans.find(args, kwargs)
        assert found.setdefault(state, plan) is plan
    assert plans.recordings == len(set(found.values())) == 3
