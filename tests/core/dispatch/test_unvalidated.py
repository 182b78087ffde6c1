"""Training on a GPU that has not been validated: checks change nothing, and a wrong kernel gives way to stock code."""

import copy

import pytest
import torch

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.ops.mlp import tiled as tiled_mlp
from tests.batch.harness import padded, trainers_loss
from tests.batch.sharing.harness import PAIRS, batch_of
from tests.graphs.harness import WARM_UP, dense, gradients, model_of, reasons, replays
from tests.habits.harness import with_lora
from tests.ops.scan.harness import hybrid
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls
from tests.support.graphs import forced_replay
from tests.support.steps import assert_step_matches_stock
from tests.support.unvalidated import spoil, unvalidated

BF16 = torch.bfloat16
# Each job's model and batch, with kernels that it must run.
JOBS = {
    "dense": (lambda: model_of(dtype=BF16, tie_word_embeddings=True), dense, {"swiglu", "replay"}),
    "padded": (lambda: model_of(dtype=BF16, checkpointing=False), padded, {"attention", "unpad", "replay"}),
    "prefixes": (
        lambda: model_of(dtype=BF16, checkpointing=False),
        lambda seed: batch_of(PAIRS, seed),
        {"attention", "shared_prefix", "replay"},
    ),
    "lora": (lambda: with_lora(model_of(dtype=BF16), lora_dropout=0.1), padded, {"lora", "replay"}),
    "experts": (lambda: model_of("mixtral", dtype=BF16), dense, {"moe"}),
    "hybrid": (lambda: hybrid("qwen3_5_text", dtype=BF16), dense, {"delta_rule", "causal_conv"}),
}
MORE_JOBS = {
    "autocast": (lambda: with_lora(model_of("qwen3", checkpointing=True)), padded, {"lora", "qk_norm_rope"}),
    "mamba-1": (lambda: hybrid("jamba", dtype=BF16), dense, {"ssm_scan"}),
    "mamba-2": (lambda: hybrid("granitemoehybrid", dtype=BF16), padded, {"ssm_scan"}),
    "tiled": (lambda: with_lora(model_of(dtype=BF16)), dense, {"tiled_mlp"}),
}


def train(model, make_batch, steps, kernels="all", autocast=False):
    """Each step's loss and gradients, and then the next random numbers."""
    activate_afresh(kernels)
    torch.manual_seed(1)
    model, found = copy.deepcopy(model), []
    for seed in range(steps):
        model.zero_grad()
        with torch.autocast(DEVICE.type, BF16, enabled=autocast):
            loss = trainers_loss(model, make_batch(seed=seed))["loss"]
        loss.backward()
        found.append({"loss": loss.detach(), **gradients(model)})
    return found, torch.rand(4), torch.rand(4, device=DEVICE)


def assert_job_passes_unchanged(cache, build, make_batch, kernels, **options):
    """The checked run goes first, so that it is the one that compiles and captures."""
    model = build()
    with forced_replay():
        with unvalidated(cache) as checks:
            found = train(model, make_batch, WARM_UP + 1, **options)
            checks.assert_all_passed()
        calls = kernel_calls(la.report())
        assert kernels <= set(calls) and not reporting.has_warned(), la.report()
        expected = train(model, make_batch, WARM_UP + 1, **options)
    assert calls == kernel_calls(la.report()), f"{replays()} replays: {reasons()}"
    return found, expected


@pytest.mark.parametrize(
    "job",
    [job if DEVICE.type == "cuda" or job == "dense" else pytest.param(job, marks=pytest.mark.slow) for job in JOBS],
)
def test_a_job_passes_every_check_and_keeps_its_bits(tmp_path, job):
    torch.testing.assert_close(*assert_job_passes_unchanged(tmp_path, *JOBS[job]), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("job", MORE_JOBS)
def test_other_jobs_pass_every_check(tmp_path, monkeypatch, job):
    if job == "tiled":
        monkeypatch.setattr(tiled_mlp, "TILED_ABOVE", 0)
    found, expected = assert_job_passes_unchanged(tmp_path, *MORE_JOBS[job], autocast=job == "autocast")
    assert torch.equal(found[2], expected[2])


@pytest.mark.parametrize("checkpointing", [False, True], ids=["checkpointed", "reentrant"])
def test_checks_leave_results_and_random_numbers_alone(tmp_path, checkpointing):
    model = model_of(checkpointing=checkpointing, attention_dropout=0.1)
    with unvalidated(tmp_path) as checks:
        found = train(model, dense, 1, "rms_norm,swiglu")
        checks.assert_all_passed()
    torch.testing.assert_close(found, train(model, dense, 1, "rms_norm,swiglu"), rtol=0, atol=0)


def test_generation_is_checked_and_unchanged(tmp_path):
    activate_afresh("rms_norm,swiglu,rope")
    model, ids = model_of(use_cache=True).eval(), dense(length=3, rows=1)["input_ids"]
    with unvalidated(tmp_path) as checks, torch.inference_mode():
        found = model.generate(ids, min_new_tokens=3, max_new_tokens=3, do_sample=False)
        checks.assert_all_passed()
    assert torch.equal(found, model.generate(ids, min_new_tokens=3, max_new_tokens=3, do_sample=False))


@pytest.mark.parametrize("checkpointing", [None, False], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("kernel", ["norm_forward", "norm_backward"])
def test_a_wrong_kernel_gives_stock_code_and_one_warning(tmp_path, monkeypatch, capsys, kernel, checkpointing):
    activate_afresh("rms_norm,residual_norm,fused_linear_cross_entropy")
    model = model_of(checkpointing=checkpointing)
    spoil(monkeypatch, kernel)
    with unvalidated(tmp_path) as checks:
        assert_step_matches_stock(model)
        assert_step_matches_stock(model)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "liger-autopatch: warning" in line]
    assert "goes on with stock code" in warning and "failed their check" in warning
    assert ("output" if kernel == "norm_forward" else "gradient") in warning
    assert set(kernel_calls(la.report())) == {"fused_linear_cross_entropy"}
    assert "_softmax_rows" in (used := {name for name, *_ in checks.used}) and not {"norm_forward", kernel} & used
