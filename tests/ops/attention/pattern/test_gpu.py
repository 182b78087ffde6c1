"""What only a GPU shows: graph capture, waits, memory, and cuDNN's value for a query that sees no key."""

import pytest
import torch

import liger_autopatch as la
from tests.ops.attention.pattern.harness import (
    assert_only_the_kernel_ran,
    batches,
    build,
    calls,
    inside_a_model,
    padding,
    small,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layout", ["dense", "packed", "left"])
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_a_captured_step_follows_its_inputs(layout, backend):
    model = small("mistral", sliding_window=64, use_cache=False, attn_implementation=backend).model
    batch = batches(layout)(model)
    del batch["labels"]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(**batch)[0].square().sum().backward()
    torch.cuda.current_stream().wait_stream(stream)
    model.zero_grad()
    before, graph = calls()[0], torch.cuda.CUDAGraph()
    try:
        with la.disabled(), torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(**batch)
    except RuntimeError:
        pytest.skip("this transformers cannot be captured with such a batch")
    with torch.cuda.graph(graph):
        output = model(**batch)[0]
        (gradient,) = torch.autograd.grad(output[..., 0].sum(), model.layers[0].self_attn.k_proj.weight)
    assert layout != "packed" or calls()[0] > before
    for name in batch.keys() - {"use_cache"}:
        batch[name].copy_(batch[name].flip(0))
    graph.replay()
    with la.disabled():
        stock = model(**batch)[0]
        expected = torch.autograd.grad(stock[..., 0].sum(), model.layers[0].self_attn.k_proj.weight)
    torch.testing.assert_close((output, gradient), (stock, *expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["sdpa", "eager"])
def test_waits(kind):
    padded = padding("left").bool()
    with inside_a_model():
        build(kind=kind, batch=1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            build(kind=kind, batch=1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with inside_a_model(), pytest.warns(UserWarning, match="synchroniz") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            build(None, padded, kind)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 1


def test_a_step_on_packed_tokens_needs_memory_in_proportion():
    model, peaks = small(dtype=torch.bfloat16, use_cache=False).model, []
    for tokens in (2**14, 2**14, 2**16):
        positions = torch.arange(tokens, device="cuda")[None] % 100
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(positions, position_ids=positions)[0].sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert_only_the_kernel_ran()
    assert peaks[2] <= 4.5 * peaks[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_queries_that_see_no_key_get_what_the_default_backend_gives(dtype):
    model = small(dtype=dtype, head_dim=64)
    torch.backends.cuda.enable_cudnn_sdp(True)
    try:
        batch = batches("left")(model)
        ours = model(**batch).logits.float()
        with la.disabled():
            stock = model(**batch).logits.float()
    finally:
        torch.backends.cuda.enable_cudnn_sdp(False)
    assert (ours - stock)[0, :3].norm() <= 8 * torch.finfo(dtype).eps * stock[0, :3].norm()
    assert_only_the_kernel_ran()
