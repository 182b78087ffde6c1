"""What wraps a layer moves, casts, saves or compiles its mask."""

import contextlib

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import liger_autopatch as la
from tests.ops.attention.pattern.harness import assert_only_the_kernel_ran, batches, calls, masks_given_to, small
from tests.support.compare import DEVICE
from tests.support.steps import run_step


def offloaded():
    def pack(x):
        return torch.empty_like(x, device="cpu").copy_(x), x.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda held: held[0].to(held[1]))


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("is_reentrant", "around"), [(False, contextlib.nullcontext), (True, contextlib.nullcontext), (False, offloaded)]
)
def test_checkpointing_changes_no_bit(is_reentrant, around, backend):
    model = small(attn_implementation=backend, use_cache=False)
    batch, layer = batches("left")(model), model.model.layers[0]
    expected, masks = run_step(model, batch), masks_given_to(layer)

    def checkpointed(x, attention_mask, **kwargs):
        def run(x, mask):
            return type(layer).forward(layer, x, attention_mask=mask, **kwargs)

        with around():
            return checkpoint(run, x, attention_mask, use_reentrant=is_reentrant)

    layer.forward = checkpointed
    torch.testing.assert_close(run_step(model, batch), expected, rtol=0, atol=0)
    assert calls() == (3, 0)
    assert around is offloaded or masks[0].state.value is None


def test_accelerates_hooks_build_no_mask():
    model = small(attn_implementation="eager")
    masks = masks_given_to(model.model.layers[0].self_attn)
    for module in model.model.layers[0].modules():
        add_hook_to_module(module, AlignDevicesHook(DEVICE, io_same_device=True))
    run_step(model, batches("left")(model))
    assert_only_the_kernel_ran()
    assert masks[0].state.value is None


@pytest.mark.parametrize(("backend", "compiler"), [("sdpa", "aot_eager"), ("eager", "eager")])
def test_a_compiled_layer_gets_the_mask_with_no_break_and_no_more_graphs(backend, compiler):
    def job():
        torch.compiler.reset()
        model, counter = small(attn_implementation=backend, use_cache=False), CompileCounterWithBackend(compiler)
        model.model.layers[0].compile(backend=counter, fullgraph=True)
        results = []
        for length, layout in ((12, "left"), (12, "right"), (11, "left"), (10, "left")):
            results.append(run_step(model, {name: x[:, :length] for name, x in batches(layout)(model).items()}))
        torch.compiler.reset()
        return results, counter.frame_count

    with la.disabled():
        stock = job()
    torch.testing.assert_close(job(), stock, rtol=0, atol=0)
