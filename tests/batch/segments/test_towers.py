"""A tower that loops over its images gets one attention call, a layer plan and replay, with stock's results."""

import contextlib
import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForImageTextToText
from transformers.models.qwen3_vl import modeling_qwen3_vl

import liger_autopatch as la
from liger_autopatch.integrations.trainer_step import shortcuts
from liger_autopatch.integrations.trainer_step.inserting import ANCHOR
from tests.batch.harness import KEPT, assert_stocks, noise_like, step
from tests.graphs import harness as graphs
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls
from tests.support.configs import PATCH
from tests.support.flash import flash_attn, with_flash  # noqa: F401
from tests.support.graphs import forced_replay
from tests.support.models import tiny_model

pytest.importorskip("transformers", minversion="5.17")  # Older releases take and return images in other forms.
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
LAYERS = 2
# Each has an image's frames, height and width, in patches.
GRIDS = [[(1, 2, 4), (2, 2, 2), (1, 4, 4)], [(1, 4, 6), (1, 2, 2)], [(1, 2, 2)] * 5, [(1, 2, 4), (1, 4, 4)]]


def tower_of(model_type="qwen3_vl", backend="sdpa", **options):
    model = tiny_model(model_type, AutoModelForImageTextToText, **options)
    model.set_attn_implementation(backend)
    return model.model.visual


def images(seed=0):
    grids = torch.tensor(GRIDS[seed % len(GRIDS)])
    pixels = torch.randn(int(grids.prod(1).sum()), 6 * PATCH * PATCH, generator=torch.Generator().manual_seed(seed))
    return {"pixels": pixels.to(DEVICE), "grids": grids.to(DEVICE)}


def features(tower, batch):
    found = tower(batch["pixels"].to(tower.dtype), batch["grids"]).pooler_output
    return {"loss": (found * noise_like(found)).sum(), "features": found}


def check(tower, kernels="attention,residual_norm", script=features):
    activate_afresh(kernels)
    assert_stocks(tower, images, script, KEPT)
    return la.report()


def reasons(report):
    return " | ".join(entry.reason or "" for entry in report.symbols if entry.kernel == "attention")


@pytest.mark.parametrize(
    ("model_type", "backend", "kernels"),
    [
        ("qwen3_vl", "sdpa", "all"),
        ("qwen3_vl", "eager", "attention,residual_norm"),
        slow("qwen2_vl", "sdpa", "all"),
        slow("qwen2_5_vl", "sdpa", "all"),
    ],
)
def test_one_attention_call_and_a_plan(model_type, backend, kernels):
    report = check(tower_of(model_type, backend), kernels)
    [layers] = report.layers
    assert kernel_calls(report)["attention"] == layers.planned_calls > 0 and not layers.unplanned_calls
    assert not reasons(report).strip(" |")


@pytest.mark.usefixtures("quick_attention")
class TestQuickly:
    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, reentrant):
        tower = tower_of()
        tower.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert kernel_calls(check(tower))["attention"]

    def test_bf16(self):
        assert kernel_calls(check(tower_of(dtype=torch.bfloat16)))["attention"]

    def test_verification(self, monkeypatch):
        monkeypatch.setenv("LIGER_VERIFY", "1")
        entries = [entry for entry in check(tower_of()).symbols if entry.kernel == "attention"]
        assert any(entry.verified_calls for entry in entries) and not any(entry.stock_calls for entry in entries)

    def test_a_hook_inside_a_layer_sees_the_boundaries(self):
        tower, seen = tower_of(), set()
        tower.blocks[0].attn.register_forward_pre_hook(
            lambda _, args, kwargs: seen.add(kwargs["cu_seqlens"].ndim), with_kwargs=True
        )
        assert "has a hook" in reasons(check(tower)) and seen == {1}

    def test_a_chosen_backend_keeps_the_loop(self):
        with sdpa_kernel(SDPBackend.MATH):
            report = check(tower_of())
        assert "backend of SDPA was chosen" in reasons(report) and "attention" not in kernel_calls(report)

    def test_dropout_draws_stocks_numbers(self):
        tower, found = tower_of(), []
        for block in tower.blocks:
            block.attn.attention_dropout = 0.5
        activate_afresh("attention")
        for context in (la.disabled(), contextlib.nullcontext()):
            torch.manual_seed(0)
            with context:
                found.append(features(tower, images())["features"])
        assert torch.equal(*found) and "it has dropout" in reasons(la.report())

    def test_boundaries_that_the_script_reuses(self):
        block, boundaries = tower_of().blocks[0], torch.tensor([0, 4, 12], dtype=torch.int32, device=DEVICE)
        hidden, angles = (noise_like(torch.empty(12, width, device=DEVICE)) for width in (64, 16))
        run = functools.partial(block, hidden, boundaries, position_embeddings=(angles.cos(), angles.sin()))
        activate_afresh("attention")
        for middle in (4, 9, 1):
            boundaries.data[1] = middle
            with la.disabled():
                stock = run()
            torch.testing.assert_close(run(), stock)
        assert kernel_calls(la.report())["attention"] == 3
        boundaries[2] = 11
        with pytest.raises(RuntimeError, match="split_with_sizes"):
            run()

    def test_restoring_trainers_code_leaves_the_tower_alone(self):
        tower = tower_of()
        before = kernel_calls(check(tower))["attention"]
        shortcuts.restore()
        with sdpa_kernel(SDPBackend.MATH):
            stock = features(tower, images())
        torch.testing.assert_close(features(tower, images()), stock, atol=1e-4, rtol=1e-4)
        assert kernel_calls(la.report())["attention"] > before and ANCHOR not in vars(modeling_qwen3_vl)

    def test_deactivation_restores_the_code(self):
        la.deactivate()
        code = modeling_qwen3_vl.Qwen3VLVisionAttention.forward.__code__
        check(tower_of())
        la.deactivate()
        assert modeling_qwen3_vl.Qwen3VLVisionAttention.forward.__code__ is code

    @pytest.mark.parametrize(
        ("model_type", "checkpointed", "trained"),
        [
            ("qwen3_vl", True, True),
            ("qwen3_vl", True, False),
            ("qwen2_vl", False, True),
            ("qwen2_vl", True, True),
            slow("qwen2_5_vl", True, True),
            slow("qwen2_vl", False, False),
        ],
    )
    def test_replay_serves_other_images(self, model_type, checkpointed, trained):
        tower = tower_of(model_type).requires_grad_(trained)
        if checkpointed:
            tower.gradient_checkpointing_enable({"use_reentrant": False})

        def script(own):
            found = []
            for seed in range(8):  # All these batches fit into one length bucket.
                own.zero_grad(set_to_none=True)
                found.append(features(own, images(seed)))
                if trained:
                    found[-1]["loss"].backward()
                    found.append(graphs.gradients(own))
            if trained:  # No graph has a second derivative, so the layers run again.
                loss = features(own, images(1))["loss"]
                found.append(torch.autograd.grad(loss, own.patch_embed.proj.weight, create_graph=True))
            return found

        with forced_replay():
            graphs.assert_like_eager(script, tower, None, "attention,replay,residual_norm")
        assert graphs.replays() >= 6 * LAYERS and graphs.graphs() <= 2 * LAYERS, graphs.reasons()

    @pytest.mark.usefixtures("flash_attn")
    def test_replay_under_flash_attention(self):
        tower = with_flash(tower_of(dtype=torch.bfloat16 if DEVICE.type == "cuda" else torch.float32))
        tower.gradient_checkpointing_enable({"use_reentrant": False})

        def script(own):  # Each batch has two images. They differ in their sizes, and so in the longest one.
            return [step(own, images(seed), features) for seed in (1, 3, 1, 3, 1, 3)]

        with forced_replay():
            graphs.assert_like_eager(script, tower, None, "attention,replay", 2e-2 if DEVICE.type == "cuda" else 2e-5)
        assert graphs.replays() >= 4 * LAYERS and graphs.graphs() <= 2 * LAYERS, graphs.reasons()
