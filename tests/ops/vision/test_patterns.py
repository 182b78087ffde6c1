"""A patch embedding runs as a matmul, and the positions of a multi-axis rope are computed on the CPU."""

import pytest
import torch
from torch import nn

import liger_autopatch as la
from liger_autopatch.ops.vision.positions import why_bound_to_device
from tests.batch.harness import KEPT, assert_stocks, noise_like, own_loss
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.image_text import image_layouts, tiny_image_model

pytest.importorskip("transformers", minversion="5.17")  # Older releases take and return images in other forms.


def calls(name):
    return sum(x.kernel_calls for x in la.report().symbols if x.kernel == "vision" and name in x.name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_model_with_images(dtype):
    model = tiny_image_model("qwen3_vl", dtype)
    make_batch = image_layouts(model)["left-padded"]
    activate_afresh("vision")
    for _ in range(2):
        assert_stocks(model, lambda seed: make_batch(model, seed), own_loss, KEPT)
    assert calls("Conv3d") == calls("get_rope_index") >= 2


@pytest.mark.parametrize(
    ("options", "side", "is_matmul"),
    [({}, 2, True), ({"bias": False}, 2, True), ({}, 4, False), ({"padding": 1}, 2, False), ({"groups": 2}, 2, False)],
)
def test_only_a_convolution_over_the_whole_input_is_a_matmul(options, side, is_matmul):
    activate_afresh("vision")
    layer = nn.Conv3d(4, 6, 2, **options).to(DEVICE)
    x = noise_like(torch.empty(5, 4, side, side, side, device=DEVICE))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        stock = layer(x)  # A layer outside a model keeps its own code.
        la.apply(layer, "vision")
        torch.testing.assert_close(layer(x), stock)
    assert calls("Conv3d") == is_matmul


def test_positions_for_a_wrong_batch_raise_stocks_error():
    model = tiny_image_model("qwen3_vl")
    batch = image_layouts(model)["right-padded"](model)
    activate_afresh("vision")
    batch["mm_token_type_ids"][0, -1] = 2  # There is no video.
    batch["attention_mask"][0] = 1
    with pytest.raises(TypeError, match="not an iterator"):
        model(**batch)
    assert not calls("get_rope_index")


@pytest.mark.parametrize(
    ("model_type", "name", "reason"),
    [
        ("qwen2_vl", "Qwen2VLModel", None),
        ("qwen2_5_vl", "Qwen2_5_VLModel", None),
        ("qwen3_5", "Qwen3_5Model", None),
        ("glm4v", "Glm4vModel", None),
        ("glm_image", "GlmImageModel", "stores"),  # Decoding reads positions that it has left on the model.
        ("minicpmv4_7", "MiniCPMV4_7Model", "round"),  # A helper rounds the result of `linspace`.
    ],
)
def test_only_exact_code_without_side_effects_may_run_on_the_cpu(model_type, name, reason):
    kind = getattr(pytest.importorskip(f"transformers.models.{model_type}.modeling_{model_type}"), name)
    found = why_bound_to_device(kind.get_rope_index, kind)
    assert found is None if reason is None else reason in found


def test_a_scripts_own_helper_gets_stocks_tensors(monkeypatch):
    model = tiny_image_model("qwen3_vl")
    batch, seen = image_layouts(model)["right-padded"](model), []
    activate_afresh("vision")
    model(**batch)
    stock = model.model.get_vision_position_ids

    def noting(start, grid, *args, **kwargs):
        seen.append(grid.untyped_storage().data_ptr())
        return stock(start, grid, *args, **kwargs)

    monkeypatch.setattr(model.model, "get_vision_position_ids", noting)
    model(**batch)
    assert seen == [batch["image_grid_thw"].untyped_storage().data_ptr()] * len(batch["input_ids"])
    assert calls("get_rope_index") == 1


def test_features_are_added_between_layers_without_a_mask_in_backward():
    def run():
        hidden, features = (noise_like(torch.empty(*x, 4, device=DEVICE)).requires_grad_() for x in ((2, 3), (3,)))
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
            result = model._deepstack_process(hidden, mask, features)
        return [result, *torch.autograd.grad(result.sin().sum(), (hidden, features))], set(saved)

    model = tiny_image_model("qwen3_vl").model.language_model
    mask = torch.tensor([[0, 1, 1], [1, 0, 0]], device=DEVICE).bool()
    activate_afresh("rms_norm")
    stock, stock_saves = run()
    activate_afresh("vision")
    ours, saves = run()
    assert all(map(torch.equal, ours, stock)) and calls("_deepstack_process") == 1
    assert (stock_saves, saves) == ({torch.bool}, {torch.int64})
    mask = mask[:, :2]
    with pytest.raises(IndexError, match="shape of the mask"):
        run()
