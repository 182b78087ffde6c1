"""Hybrid models on the scan kernels: dense, packed, padded, replayed and generating."""

import copy
import sys

import pytest
import torch
import transformers
from packaging.version import Version

import liger_autopatch as la
from liger_autopatch.batch.layout import DOCUMENTS
from liger_autopatch.core import runtime
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.ops.scan import pattern as scan
from tests.batch import harness as unpad
from tests.batch.harness import trainers_loss
from tests.graphs import harness as replay
from tests.ops.scan.harness import SCANS, USED, assert_all_on_kernels, each_family, entries, hybrid, reasons
from tests.ops.tensors import normal
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls, pooled_differences
from tests.support.graphs import forced_replay
from tests.support.models import tiny_batch, tiny_model
from tests.support.reference import fp64_tolerated, precise_copy
from tests.support.steps import assert_step_matches_stock

LENGTHS = (5, 1, 7)
# In earlier versions, Granite's mask ignores packing, and LFM2's layers hand on no keyword but `seq_idx`.
from_5_27 = pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="needs transformers 5.27")
SHORT = ("111111", "110000", "111100")


@each_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step(family, dtype):
    activate_afresh(SCANS)
    assert_step_matches_stock(hybrid(family, dtype=dtype, use_cache=dtype == torch.float32))
    assert_all_on_kernels(family)


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_verification_under_autocast_with_a_cache(family, monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    activate_afresh(SCANS)
    model = hybrid(family, use_cache=True)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        model(**tiny_batch(model, batch_size=1)).loss.backward()
    assert_all_on_kernels(family)
    assert all(entry.verified_calls and entry.max_error for entry in entries() if entry.kernel_calls), reasons()


def packed_step(model, tokens, without):
    lengths = torch.tensor(LENGTHS, device=DEVICE)
    boundaries = {
        "position_ids": torch.cat([torch.arange(length, device=DEVICE) for length in LENGTHS])[None],
        "seq_idx": torch.repeat_interleave(lengths).int()[None],
        "cu_seq_lens_q": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
    }
    boundaries.pop(without, None)
    return unpad.step(model, tokens, lambda model, ids: weighted(model(input_ids=ids, **boundaries).logits))


def separate_step(model, tokens):
    def script(model, ids):
        return weighted(torch.cat([model(input_ids=part).logits for part in ids.split(LENGTHS, 1)], 1))

    with la.disabled():
        return unpad.step(model, tokens, script)


def weighted(logits):
    return {"loss": (logits * unpad.noise_like(logits)).sum(), "logits": logits}


@pytest.mark.parametrize(
    ("family", "on_kernels", "without"),
    [
        ("qwen3_5_text", True, "seq_idx"),
        ("qwen3_5_text", False, None),
        pytest.param("granitemoehybrid", True, None, marks=from_5_27),
        ("lfm2", True, None),
    ],
)
def test_packed_documents_train_as_they_would_apart(family, on_kernels, without, monkeypatch):
    model = hybrid(family)
    reference = precise_copy(model)
    activate_afresh(SCANS)
    if not on_kernels:
        monkeypatch.setattr(runtime, "DTYPES", ())

    def trial(seed):
        tokens = tiny_batch(model, 1, sum(LENGTHS), seed)["input_ids"]
        with fp64_tolerated():
            exact = separate_step(reference, tokens)
        return packed_step(model, tokens, without), separate_step(model, tokens), exact

    assert not pooled_differences(map(trial, range(16)))
    if on_kernels:
        assert_all_on_kernels(family)
    else:
        assert "has no kernel" in reasons() and not any(entry.kernel_calls for entry in entries())


@pytest.mark.parametrize(
    ("family", "kernels", "options", "without"),
    [
        ("lfm2", "all", {"use_cache": True}, None),
        ("lfm2", SCANS, {"use_cache": True, "attn_implementation": "eager"}, None),
        ("lfm2", "all", {}, "position_ids"),
        ("qwen3_5_text", "all", {"use_cache": True}, "seq_idx"),
        pytest.param("granitemoehybrid", "all", {"use_cache": True}, None, marks=from_5_27),
        pytest.param("kimi_linear", SCANS, {"use_cache": True}, "seq_idx", marks=from_5_27),
    ],
)
def test_attention_keeps_to_the_boundaries_that_the_scans_get(family, kernels, options, without, capsys):
    model = hybrid(family, **options) if family in USED else tiny_model(family, **options)
    tokens = tiny_batch(model, 1, sum(LENGTHS))["input_ids"]
    activate_afresh(kernels)
    torch.testing.assert_close(packed_step(model, tokens, without), separate_step(model, tokens), rtol=1e-3, atol=1e-3)
    assert "causal_conv" in kernel_calls(la.report()) and "warning" not in capsys.readouterr().err
    assert ("attention" in kernel_calls(la.report())) == (kernels == "all")


@from_5_27
def test_a_model_with_a_convolution_that_would_ignore_boundaries_still_refuses_them():
    model = tiny_model("inkling2_text")
    activate_afresh(SCANS)
    with pytest.raises(ValueError, match="packed sequences"):
        packed_step(model, tiny_batch(model, 1, sum(LENGTHS))["input_ids"], None)


def test_a_packed_batch_continues_its_first_document_from_a_cache():
    model, ids = hybrid("lfm2", use_cache=True).eval(), torch.arange(5, 14, device=DEVICE)[None]
    with la.disabled():
        apart = torch.cat([model(part).logits for part in ids.split(6, 1)], 1)
    activate_afresh()
    first = model(ids[:, :3])
    later = {"past_key_values": first.get("cache") or first["past_key_values"], "attention_mask": torch.ones_like(ids)}
    documents = torch.tensor([[7, 7, 7, 0, 0, 0]], device=DEVICE).int()
    torch.testing.assert_close(model(ids[:, 3:], seq_idx=documents, **later).logits + 0, apart[:, 3:])
    assert "causal_conv" in kernel_calls(la.report())


def test_a_convolution_does_not_keep_to_boundaries_that_its_scan_never_gets():
    model = hybrid("jamba")
    convolve = sys.modules[type(model).__module__].causal_conv1d_fn
    x, weight, documents = normal(1, 8, 6), normal(8, 3), torch.tensor([[0, 0, 0, 1, 1, 1]], device=DEVICE)

    def outcome():
        try:
            return convolve(x, weight, seq_idx=documents).tolist()
        except (ValueError, NotImplementedError) as refusal:  # transformers raises this from 5.27 on.
            return str(refusal)

    stock = outcome()
    activate_afresh(SCANS)
    assert outcome() == stock and "does not hand a packed batch's boundaries on" in reasons()


def check_never_computed(model, rows, kernels=SCANS):
    unpad.check(model, rows, trainers_loss, unpad.NEVER, kernels=f"{unpad.KERNELS},{kernels}")


@pytest.mark.parametrize(
    ("family", "rows", "reentrant"),
    [
        ("qwen3_5_text", SHORT, None),
        ("granitemoehybrid", unpad.LEFT, False),
        pytest.param("lfm2", unpad.BOTH, True, marks=from_5_27),
    ],
)
def test_padding_is_skipped_inside_the_mixers_too(family, rows, reentrant):
    model = hybrid(family)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_never_computed(model, rows)
    assert_all_on_kernels(family)


def test_a_flat_rows_boundaries_and_the_scripts_both_count():
    convolve = sys.modules[type(hybrid("lfm2")).__module__].causal_conv1d_fn
    x, weight = normal(1, 8, 6), normal(8, 3)
    apart = torch.cat([convolve(part, weight) for part in x.split((2, 1, 3), 2)], 2)
    rows, packed = torch.tensor([[[0, 0, 1, 1, 1, 1]], [[0, 0, 0, 1, 1, 1]]], device=DEVICE)
    activate_afresh(SCANS)
    torch.testing.assert_close(convolve(x, weight, seq_idx=packed, **{DOCUMENTS: rows}), apart)
    assert_all_on_kernels("lfm2")


def test_a_mixer_whose_layer_hands_on_no_keywords_keeps_its_padding():
    unpad.check(hybrid("jamba"), SHORT, trainers_loss, reason="where a row ends", kernels=f"{unpad.KERNELS},{SCANS}")
    assert_all_on_kernels("jamba")


def test_a_scan_that_is_not_selected_still_keeps_the_rows_apart():
    check_never_computed(hybrid("qwen3_5_text"), SHORT, "causal_conv")
    assert {entry.kernel for entry in entries() if entry.kernel_calls} == {"causal_conv"}


@from_5_27
def test_a_convolution_whose_formula_is_not_recognised_on_the_gpu_runs_on_each_row(monkeypatch):
    model, prove = hybrid("lfm2", dtype=torch.bfloat16), scan.prove

    def only_in_fp32(binding, probe):
        if probe.kwargs[binding.like].dtype != torch.float32:
            raise Mismatch("no")
        return prove(binding, probe)

    monkeypatch.setattr(scan, "prove", only_in_fp32)
    check_never_computed(model, SHORT)
    assert not any(entry.kernel_calls for entry in entries())


@from_5_27
def test_a_convolution_that_stops_being_told_the_documents_ends_the_skipping(monkeypatch):
    model = hybrid("lfm2")
    check_never_computed(model, SHORT)
    module = sys.modules[type(model).__module__]
    convolve = module.causal_conv1d_fn
    monkeypatch.setattr(module, "causal_conv1d_fn", lambda *args, **named: convolve(*args, **named | {DOCUMENTS: None}))
    unpad.assert_stocks(model, lambda seed: unpad.padded(SHORT, seed), trainers_loss, reason="where a row ends")


@from_5_27
def test_a_convolution_that_does_not_mask_its_padding_keeps_that_on_the_left(monkeypatch):
    model = hybrid("lfm2")
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_mask_to_padding_states", lambda x, mask: x)
    check_never_computed(model, SHORT)
    unpad.assert_stocks(model, lambda seed: unpad.padded(unpad.LEFT, seed), trainers_loss, reason="read the padding")


@each_family
def test_one_graph_serves_several_lengths(family):
    def script(model):
        return [replay.step(model, replay.dense(length, length, rows=1)) for length in (5, 7, 6, 9)]

    model = hybrid(family)
    with forced_replay():
        replay.assert_like_eager(script, model, 2 * model.config.num_hidden_layers, f"replay,{SCANS}")
    assert_all_on_kernels(family)


@pytest.mark.parametrize(
    ("family", "checkpointed"), [pytest.param("lfm2", False, marks=from_5_27), ("granitemoehybrid", True)]
)
def test_a_flat_row_is_replayed_with_each_batchs_own_documents(family, checkpointed):
    batches = [("1111", "1100"), ("1000", "1111"), ("1110", "1000"), ("11111", "11100")]

    def script(model):
        results = [unpad.step(model, unpad.padded(rows, seed), trainers_loss) for seed, rows in enumerate(batches)]
        assert unpad.skips() == 4, unpad.reasons()
        return results

    model = hybrid(family)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with forced_replay():
        replay.assert_like_eager(script, model, 2 * 2, f"replay,{unpad.KERNELS},{SCANS}")


@each_family
def test_generation_gives_stocks_tokens(family):
    model = hybrid(family, use_cache=True).eval()
    prompt = tiny_batch(model, length=6)["input_ids"]
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    stock = copy.deepcopy(model).generate(prompt, **options, output_logits=True, return_dict_in_generate=True)
    activate_afresh(SCANS)
    ours = model.generate(prompt, **options, output_logits=True, return_dict_in_generate=True)
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits)
    assert_all_on_kernels(family)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gemma4_text"])
def test_head_norms_fuse_with_a_partial_rotation_and_with_one_of_each_tensor(model_type, monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    activate_afresh("qk_norm_rope,rms_norm,rope")
    windows = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 0}
    model = hybrid(model_type) if model_type in USED else unpad.tiny_model(model_type, use_cache=False, **windows)
    assert_step_matches_stock(model)
    [entry] = [entry for entry in la.report().symbols if entry.kernel == "qk_norm_rope"]
    assert entry.kernel_calls and entry.verified_calls and not entry.stock_calls, la.report()


def test_a_fallback_that_has_no_kernel_is_reported_with_what_to_install():
    activate_afresh("delta_rule")
    assert_step_matches_stock(unpad.tiny_model("kimi_linear"))
    assert "flash-linear-attention has a kernel" in reasons() and not any(entry.kernel_calls for entry in entries())
