"""The MLP and LoRA kernels under hooks like ZeRO-3's. `tests/integrations/test_distributed.py` has DeepSpeed's own."""

import pytest
import torch

import liger_autopatch as la
from tests.habits.harness import assert_like_stock, model_of, with_lora
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.models import tiny_batch


class _Noted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, note):
        ctx.note = note
        return x.detach()

    @staticmethod
    def backward(ctx, grad):
        ctx.note()
        return grad, None


def partition(model):
    """Hooks each module in the MLPs, and returns the list of events. A weight is NaN except in its own forward."""
    events = []

    def hook(name, module):
        whole = {weight: weight.data for weight in module.parameters(recurse=False)}

        def note(event, is_whole):
            events.append((name, event))
            for weight, values in whole.items():
                weight.data = values if is_whole else torch.full_like(values, torch.nan)

        def before(module, args):
            note("before forward", True)
            return (_Noted.apply(args[0], lambda: note("after backward", False)),)

        def after(module, args, y):
            note("after forward", False)
            return _Noted.apply(y, lambda: note("before backward", True))

        before.__module__ = after.__module__ = "deepspeed.runtime.zero.parameter_offload"
        module.ds_id = name
        module.register_forward_pre_hook(before)
        module.register_forward_hook(after)
        note("partitioned", False)

    for name, module in model.named_modules():
        if ".mlp" in name:
            hook(name, module)
    return events


def adapted(family="llama", **options):
    return with_lora(model_of(family), r".*mlp\..*_proj", lora_alpha=12, **options).train()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_values_and_gradients_are_stocks(family, dtype):
    def code(run):
        partition(run.model)
        return run.step()

    assert_like_stock(code, adapted(family).to(dtype), {"swiglu", "lora"}, "swiglu,lora")


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_hooks_run_in_stocks_order(is_checkpointed):
    def events_of_a_step():
        model = adapted(lora_dropout=0.1)
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        events = partition(model)
        model(**tiny_batch(model)).loss.backward()
        return events

    la.deactivate()
    expected = events_of_a_step()
    activate_afresh("swiglu,lora")
    assert events_of_a_step() == expected
    assert {"swiglu", "lora"} <= set(kernel_calls(la.report()))


@pytest.mark.parametrize(("name", "kernel"), [("act_fn", "swiglu"), ("up_proj.lora_B.default", "lora")])
def test_another_hook_sees_its_modules_real_output(name, kernel):
    def code(run):
        partition(run.model)
        seen = []
        run.model.model.layers[0].mlp.get_submodule(name).register_forward_hook(lambda *args: seen.append(args[2]))
        return run.step() | {"output": seen[0].detach()}

    assert_like_stock(code, adapted(), {"swiglu", "lora"} - {kernel}, "swiglu,lora")
