import importlib
import json
import re
import sys
from dataclasses import replace
from unittest import mock

import pytest

from liger_autopatch.cli import compare, gpu_time
from liger_autopatch.cli.launch import BOOTSTRAP
from liger_autopatch.cli.step_recorder import VARIABLE, Record, read_record
from liger_autopatch.core.runtime import KERNEL_NAMES
from tests.support.processes import LIGER_RUN, REPOSITORY, run, search_path, write_files

# Unseeded, with accumulation, checkpointing, a loss scaler that skips its first step, and two optimizers.
AWKWARD_LOOP = """
    import atexit, torch
    from torch.utils.checkpoint import checkpoint

    atexit.register(lambda: open("checkpoint", "w").close())
    layer = torch.nn.Linear(4, 4)
    optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in layer.parameters()]
    scaler = torch.amp.GradScaler("cpu")
    for step in range(100):
        total = 0.0
        for _ in range(2):
            loss = checkpoint(layer, torch.randn(3, 4, requires_grad=True), use_reentrant=True).square().mean()
            scaler.scale(loss * (1 if step else float("inf"))).backward()
            total += loss.item()
        print(total, flush=True)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        layer.zero_grad()
"""


def test_the_recorder_sees_each_steps_loss_and_stops_before_anything_is_saved(tmp_path):
    write_files(tmp_path, {"train.py": AWKWARD_LOOP})
    variables = {VARIABLE: f"3:{tmp_path}", "PYTHONPATH": search_path(BOOTSTRAP)}
    result = run(sys.executable, "train.py", cwd=tmp_path, **variables)
    assert result.returncode == 0, result.stderr
    printed = [float(line) for line in result.stdout.split()]
    assert len(printed) == 4
    assert read_record(tmp_path).losses == printed[1:]
    assert not (tmp_path / "checkpoint").exists()


def test_the_example_gives_stocks_losses_on_our_kernels(tmp_path):
    example = REPOSITORY / "examples" / "train.py"
    assert "import liger" not in example.read_text()
    report = tmp_path / "report.json"
    options = ("--compare", "--steps", "4", "--strict", "--verify", "1", "--report", report)
    result = run(*LIGER_RUN, *options, example, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("The script runs twice")

    losses = re.findall(r"^loss, step \d+ +(\S+) +(\S+)", result.stdout, re.MULTILINE)
    assert len(losses) == 4
    for stock, patched in losses:
        assert float(patched) == pytest.approx(float(stock), rel=1e-5)
    for text in ("step time", "peak memory", "mean nothing", "LlamaRMSNorm", "matmuls", "verification passed"):
        assert text in result.stdout
    assert re.match("The losses agree within rounding.* in fp32", result.stdout.splitlines()[-1])
    ran = {entry["kernel"] for entry in json.loads(report.read_text())["symbols"] if entry["kernel_calls"]}
    assert ran >= {"rms_norm", "rope", "swiglu", "fused_linear_cross_entropy", "attention", "unpad"}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("raise KeyError('no data')", "stock run failed after 0 optimizer step(s), with exit status 1: KeyError"),
        ("def (", "SyntaxError"),
        ("import os; os.kill(os.getpid(), 9)", "the stock run failed after 0 optimizer step(s), on signal 9"),
        ("print('evaluating only')", "the stock run ended without an optimizer step"),
    ],
)
def test_a_run_that_fails_or_never_steps_is_named_with_the_cause(tmp_path, script, message):
    write_files(tmp_path, {"train.py": script})
    result = run(*LIGER_RUN, "--compare", "train.py", cwd=tmp_path)
    assert result.returncode == 1
    assert message in next(line for line in result.stderr.splitlines() if line.startswith("liger-run: "))


def test_a_failure_of_the_patched_run_alone_is_named(tmp_path):
    script = """
        import os
        assert "LIGER_KERNELS" not in os.environ, "only when patched"
        import torch
        torch.optim.SGD([torch.zeros(1)]).step()
    """
    write_files(tmp_path, {"train.py": script})
    result = run(*LIGER_RUN, "--compare", "train.py", cwd=tmp_path)
    assert result.returncode == 1
    assert re.search("the patched run failed .*AssertionError: only when patched", result.stderr)


def test_the_table_holds_medians_and_ratios():
    stock = Record([2.0, 1.0, 0.5, 0.4], [50.0, 50.2, 50.4, 59.0], peak_bytes=4 * 2**30, on_gpu=True)
    patched = Record([2.0, 1.001, 0.5, 0.4], [90.0, 90.1, 90.2, 90.3], peak_bytes=2**30, on_gpu=True)
    rows = [" ".join(row.split()) for row in compare._table(stock, patched).splitlines()]
    assert "loss, step 2 1.000000 1.001000 difference +1.0e-03" in rows
    assert "step time, ms 200.0 100.0 2.00 x the speed" in rows
    assert "peak memory, GiB (GPU) 4.00 1.00 0.25 x the memory" in rows
    assert "at most 0.0500% apart" in compare.judge(stock, patched).text


@pytest.mark.parametrize(
    ("theirs", "ours", "is_half", "start"),
    [
        ([2.0, 1.0], [2.0, 1.01], True, "The losses agree"),
        ([2.0, 1.0], [2.0, 1.01], False, "The losses DIFFER at step 2, by 0.50%"),
        ([2.0, 1.0], [2.1, 1.0], True, "The losses DIFFER at step 1"),
        ([2.0, 1e-4], [2.0, 2e-4], False, "The losses agree"),
        ([-2.0, 0.0], [-2.0, 0.0], False, "The losses agree"),
        ([2.0, 1.0], [2.0, float("nan")], True, "The losses DIFFER at step 2, as one is not finite"),
        ([2.0, float("inf")], [2.0, 1.0], True, "The losses DIFFER at step 2, as one is not finite"),
        ([2.0, float("nan")], [2.0, float("nan")], True, "No verdict on the losses: both runs' are not finite"),
        ([0.0, 1e-7], [2e-9, 1.1e-7], True, "No verdict on the losses: they are too near zero"),
        ([0.0], [0.5], True, "The losses DIFFER"),
        ([None], [None], True, "No verdict on the losses: the script did not call backward"),
    ],
)
def test_the_verdict_on_the_losses(theirs, ours, is_half, start):
    verdict = compare.judge(Record(theirs, has_half_precision=is_half), Record(ours))
    assert verdict.text.startswith(start) and verdict.differs == ("DIFFER" in start)


UNLIKE_RUNS = """
    import os, sys, torch

    is_stock = "LIGER_KERNELS" not in os.environ
    layer = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters())
    for step in range(6):
        if sys.argv[1] == "profiled" and step == 3:
            with torch.profiler.profile():
                layer(torch.ones(4))
        if is_stock and step and sys.argv[1] == "large":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        if is_stock and step and sys.argv[1] == "handled":
            sys.exit(1)
        with torch.autocast("cpu"):
            loss = layer(torch.ones(4)).float().square().sum()
        (loss * (1.5 if is_stock and sys.argv[1] == "wrong" else 1)).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("options", "status"), [((), 0), (("--strict",), 1)])
def test_only_strict_makes_a_difference_fail(tmp_path, options, status):
    write_files(tmp_path, {"train.py": UNLIKE_RUNS})
    result = run(*LIGER_RUN, "--compare", "--steps", "1", *options, "train.py", "wrong", cwd=tmp_path)
    assert result.returncode == status, result.stderr
    assert re.match("The losses DIFFER at step 1, .* below fp32", result.stdout.splitlines()[-1])


def test_the_patched_job_runs_when_stock_is_out_of_memory(tmp_path):
    write_files(tmp_path, {"train.py": UNLIKE_RUNS})
    result = run(*LIGER_RUN, "--compare", "train.py", "large", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert "ran out of memory after 1 step(s). With the kernels the job fits: it took 6" in result.stdout
    assert "Where a patched step's time goes" in result.stdout and "ended by itself" not in result.stdout
    assert "The losses agree" in result.stdout and re.search(r"step time, ms +- +\d", result.stdout)


def test_the_patched_job_runs_when_the_script_has_handled_stocks_failure(tmp_path):
    write_files(tmp_path, {"train.py": UNLIKE_RUNS})
    result = run(*LIGER_RUN, "--compare", "train.py", "handled", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert "The stock run failed after 1 step(s). With the kernels the job runs: it took 6" in result.stdout


def test_the_stock_run_is_stock_though_the_script_activates_kernels(tmp_path):
    script = """
        import liger_autopatch as la
        from tests.integrations.loops import batch, llama, train
        model = llama(num_hidden_layers=1)
        assert la.apply(model, "rms_norm")
        model(**batch(0))
        print("any kernel:", any(entry.kernel_calls for entry in la.report().symbols))
        train(model)
    """
    write_files(tmp_path, {"train.py": script})
    variables = {"PYTHONPATH": search_path(REPOSITORY), "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    result = run(*LIGER_RUN, "-k", "rope", "--compare", "--steps", "1", "train.py", cwd=tmp_path, **variables)
    assert re.findall(r"any kernel: (\w+)", result.stderr) == ["False", "True"], result.stderr


def test_the_scripts_own_profiler_goes_first(tmp_path):
    write_files(tmp_path, {"train.py": UNLIKE_RUNS})
    result = run(*LIGER_RUN, "--compare", "--steps", "4", "train.py", "profiled", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "step time" in result.stdout and "time goes" not in result.stdout


@pytest.mark.slow
def test_a_trainer_job_with_use_liger_kernel(tmp_path):
    script = """
        from tests.integrations.loops import llama
        from tests.integrations.trainers import make_trainer
        make_trainer(llama(num_hidden_layers=1), "out", max_steps=3, use_liger_kernel=True).train()
    """
    write_files(tmp_path, {"train.py": script})
    variables = {"PYTHONPATH": search_path(REPOSITORY), "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    result = run(*LIGER_RUN, "--compare", "--strict", "train.py", cwd=tmp_path, **variables)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].startswith("The losses agree") and "LlamaRMSNorm" in result.stdout


CHECKPOINTED = Record([1.0] * 4, [1.0, 2.0, 3.0, 4.0], peak_bytes=2**33, is_checkpointed=True, gpu_capacity=80 * 2**30)
FASTER = Record([1.0] * 4, [1.0, 1.75, 2.5, 3.25], peak_bytes=20 * 2**30)


@pytest.mark.parametrize(
    ("outcome", "text"),
    [
        (FASTER, "costs 25% of the patched step, and these steps fit without it: 750.0 ms in 20.00 GiB of 80"),
        (CHECKPOINTED, "costs this job no time"),
        (replace(FASTER, losses=[2.0] * 4), "is unknown: without it, the job took other steps or had other losses"),
        (replace(FASTER, losses=[1.0]), "is unknown"),
        (compare._RunFailed("it failed", Record(), "OutOfMemoryError: CUDA out of memory"), "needs gradient check"),
        (compare._RunFailed("it failed", Record(), "KeyError"), "is unknown: it failed"),
    ],
)
def test_what_checkpointing_costs(monkeypatch, outcome, text):
    monkeypatch.setattr(compare, "_run", mock.Mock(side_effect=[outcome]))
    assert text in compare._try_without_checkpointing(["train"], 4, CHECKPOINTED)


@pytest.mark.parametrize("change", [{"is_checkpointed": False}, {"peak_bytes": 70 * 2**30}, {"gpu_capacity": 0}])
def test_only_a_checkpointed_job_with_gpu_memory_to_spare_runs_a_third_time(monkeypatch, change):
    monkeypatch.setattr(compare, "_run", None)
    assert compare._try_without_checkpointing(["train"], 4, replace(CHECKPOINTED, **change)) is None


def test_the_third_run_has_kernels_and_no_checkpointing(tmp_path, monkeypatch, capfd):
    script = """
        import os, torch
        from tests.integrations.loops import batch, llama
        model = llama(num_hidden_layers=1).train()
        model.gradient_checkpointing_enable()
        print("run:", os.environ.get("LIGER_KERNELS"), model.model.layers[0].gradient_checkpointing)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(2):
            model(**batch(step)).loss.backward()
            optimizer.step()
    """
    write_files(tmp_path, {"train.py": script})
    monkeypatch.setenv("LIGER_KERNELS", "rope")
    monkeypatch.setenv("PYTHONPATH", search_path(REPOSITORY))
    monkeypatch.setattr(compare, "_has_memory_to_spare", lambda record: True)
    assert compare.compare([sys.executable, str(tmp_path / "train.py")], 2, None, True) == 0
    out, err = capfd.readouterr()
    assert re.findall("(?m)^run: (.*)", err) == ["None True", "rope True", "rope False"]
    assert "Gradient checkpointing costs" in out and out.splitlines()[-1].startswith("The losses agree")


def test_a_gpus_time_is_shared_out():
    importlib.import_module("liger_autopatch.kernels")  # A kernel enters KERNEL_NAMES when it is defined.
    kernels = {"nvjet_tst_128x256": 40, "attention_forward": 10, "cudnn_generated_sdpa": 5, "norm_forward": 15}
    kernels |= {f"void at::native::copy_{size}(int)": size for size in range(1, 8)}
    events = [{"cat": "kernel", "name": name, "dur": 1000 * ms} for name, ms in kernels.items()]
    found = gpu_time.milliseconds_by_group([*events, {"cat": "cuda_runtime", "name": "launch"}], KERNEL_NAMES)
    rows = [" ".join(row.split()) for row in gpu_time.describe(found, 200.0, True).splitlines()]
    assert rows[1].startswith("102.0 ms 51% GPU idle")
    assert rows[2:5] == ["40.0 ms 20% matmuls", "15.0 ms 8% attention", "15.0 ms 8% our kernels"]
    assert (rows[6], rows[-1]) == ("7.0 ms 4% stock: copy_7", "3.0 ms 2% stock: 2 other operations")


def test_the_profiled_step_is_not_timed():
    assert compare._step_seconds(Record([1.0] * 3, [0.0, 1.0, 9.0], profiled_steps=[3]), 1) == 1.0


def test_every_step_has_its_row():
    record = Record([1.0] * 25, list(range(25)), peak_bytes=1)
    assert compare._table(record, record).count("loss, step") == 25


def test_the_warm_up_is_shown_apart_from_the_steady_steps():
    stock = Record([1.0] * 8, [10.0 + step for step in range(8)], peak_bytes=1)
    ends = [12.0, 14.0, 17.0, 20.0, 20.1, 20.2, 20.3, 22.0]
    patched = Record([1.0] * 8, ends, warming_steps=[1, 3, 4, 8], peak_bytes=1)
    rows = [" ".join(row.split()) for row in compare._table(stock, patched).splitlines()]
    assert "warm-up, s 13.0 20.0 until the end of step 4, with loading" in rows
    assert "step time, ms 1000.0 100.0 10.00 x the speed" in rows
    assert "still warming up" not in " ".join(compare._notes(stock, patched, 8))
    patched.warming_steps.insert(-1, 6)
    assert "still warming up" in " ".join(compare._notes(stock, patched, 8))


def test_the_notes_say_when_a_comparison_shows_little():
    notes = " ".join(compare._notes(Record([1.0], [0.0]), Record([float("nan")], [0.0]), steps=10))
    for text in ("ended by itself, after 1 step", "at least two steps", "No kernel ran"):
        assert text in notes
