from dataclasses import replace
from importlib.metadata import version

import pytest
import torch

from benchmarks import first_step, long_run, longest, results, steps
from benchmarks.step_results import by_workload
from benchmarks.training import providers
from benchmarks.training.capacity import predict, run_through_peak
from benchmarks.training.models import build_model, draw_weights, sharing_memory
from benchmarks.training.profiling import summarise
from benchmarks.training.step import Step
from benchmarks.training.workloads import WORKLOADS
from tests.benchmarks.workloads import runnable


@pytest.mark.parametrize("name", [name for name in WORKLOADS if not WORKLOADS[name].under_trainer])
def test_every_workload_trains_or_decodes_repeatably(name):
    workload = runnable(WORKLOADS[name].tiny())
    step = Step(workload)
    assert step.model.config._attn_implementation == ("eager" if name in ("sinks", "gemma2-2b") else "sdpa")
    assert name != "gemma2-2b" or step.model.config.attn_logit_softcapping
    first = step().item()
    assert Step(workload)().item() == first
    step.optimizer.param_groups[0]["lr"] = 2e-4
    while step.taken < 2 * len(step.batches):
        step()
    assert step().item() < first


def test_a_model_built_in_shared_memory_gets_the_same_weights_afterwards():
    workload = WORKLOADS["qwen3-moe"].tiny()
    with sharing_memory():
        model = build_model(workload)
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    assert len({matrix.untyped_storage().data_ptr() for matrix in matrices}) <= 2 < len(matrices)
    draw_weights(model)
    assert all(map(torch.equal, model.parameters(), Step(workload).model.parameters()))


def test_a_run_records_every_provider_and_shows_which_kernels_ran(tmp_path):
    options = ["--tiny", "--workloads", "llama-1b", "--csv", str(tmp_path / "r.csv"), "--profile", str(tmp_path)]
    assert steps.main([*options, "--providers", "eager", "compile", "ours:all,-rope"]) == 0
    cells = by_workload(results.read(tmp_path / "r.csv"))["llama-1b"]
    assert set(cells) == {"eager", "floor", "compile", "ours:all,-rope"}
    for provider in ("compile", "ours:all,-rope"):
        assert set(cells[provider]) == {*steps.METRICS, "gradient_norm", "idle_ms", "idle_share"}
        assert cells[provider]["last_loss"].value == pytest.approx(cells["eager"]["last_loss"].value, rel=1e-2)
    assert cells["eager"]["time_ms"].torch == version("torch")
    [calls] = [line for line in (tmp_path / "profiles.txt").read_text().splitlines() if line.startswith("kernel calls")]
    assert "fused_linear_cross_entropy" in calls
    assert " rope" not in calls


def test_stock_code_is_never_reported_as_ours(patched):
    with pytest.raises(ValueError, match="no kernel ran"):
        providers.kernel_use("ours")


@pytest.mark.parametrize(
    ("provider", "message"), [("fast", "is none of"), ("ours:rop", "rope"), ("ours:none", "selects no kernel")]
)
def test_an_unknown_provider_is_refused(provider, message, capsys):
    with pytest.raises(SystemExit):
        steps.main(["--providers", provider])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_floor_counts_matmuls_attention_and_the_optimizer_only():
    durations = {
        "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT": 1000,
        "void cutlass::device_kernel<at::cuda::detail::enable_3x_kernel_for_sm9x<GemmUniversal>>(Params)": 2000,
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16": 4000,
        "void pytorch_flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<cutlass::bfloat16_t>(Params)": 8000,
        "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>(int)": 16000,
        "triton_poi_fused__scaled_dot_product_flash_attention_mul_3": 32000,
        "void at::native::vectorized_elementwise_kernel<8, at::native::CUDAFunctor_add<c10::BFloat16> >(int)": 64000,
    }
    events = [{"cat": "kernel", "name": name, "dur": duration} for name, duration in durations.items()]
    profile = summarise([*events, {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 5}])
    assert [profile.milliseconds[group] for group in ("matmul", "attention", "optimizer")] == [3, 12, 16]
    assert profile.floor_ms == 31
    assert profile.idle(step_seconds=0.254) == {"idle_ms": 127, "idle_share": 0.5}
    assert "GPU busy 127.00 ms in 7 launches" in profile.text()
    assert "vectorized_elementwise_kernel<8, CUDAFunctor_add<BFloat16> >" in profile.text()


def test_the_longest_sequence_is_predicted_from_the_slope():
    assert predict({1000: 20.0, 2000: 25.0}, capacity=80.0) == 13000
    with pytest.raises(ValueError, match="did not grow"):
        predict({1000: 20.0, 2000: 20.0}, capacity=80.0)


def test_a_run_through_the_peak_stops_below_the_top_layers():
    pytest.importorskip("peft")
    workload = WORKLOADS["llama-8b-lora"].tiny()
    step = Step(replace(workload, shape=replace(workload.shape, layers=3)))
    step.model.gradient_checkpointing_enable({"use_reentrant": False})
    run_through_peak(step)
    layers = step.model.get_decoder().layers
    assert [any(parameter.grad is not None for parameter in layer.parameters()) for layer in layers] == [
        False,
        True,
        True,
    ]


def test_the_longest_sequence_is_told_apart_from_its_prediction():
    found = {"probes": {8: 1.0}, "predicted": 100, "tried": {98: None, 94: 7.0}}
    assert longest.account(found, "step") == (
        "ran 8 tokens up to the memory's peak, 1.0 GiB; extrapolated to a limit of 100; 98 ran out of memory; "
        "ran 94, a whole step, 7.0 GiB"
    )


@pytest.mark.slow
def test_the_longest_sequence_needs_a_gpu_but_its_probes_run(capsys):
    assert longest.main(["--tiny", "--providers", "ours"]) == 0
    assert "ours: ran 4 tokens" in capsys.readouterr().out


@pytest.mark.slow
def test_the_first_step_is_timed_cold_and_warm(tmp_path):
    assert first_step.main(["--tiny", "--providers", "ours", "--csv", str(tmp_path / "r.csv")]) == 0
    assert [(row.mode, row.value > 0) for row in results.read(tmp_path / "r.csv")] == [("cold", True), ("warm", True)]


def test_a_long_run_has_totals_at_each_mark(tmp_path):
    options = ["--tiny", "--providers", "eager", "--steps", "3", "1", "--csv", str(tmp_path / "r.csv")]
    assert long_run.main(options) == 0
    totals = {row.mode: row.value for row in results.read(tmp_path / "r.csv") if row.metric == "total_s"}
    assert 0 < totals["1 steps"] < totals["3 steps"]
