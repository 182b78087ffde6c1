"""`liger-run --doctor`: check this installation, and give a remedy for each problem."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from liger_autopatch import __version__
from liger_autopatch.config import Settings
from liger_autopatch.integrations.patchers import PATCHERS
from .launch import BOOTSTRAP

NO_GPU = "torch sees none, so models run stock code"


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    subject: str
    text: str
    remedy: str = ""


def doctor() -> int:
    """Print every finding. The exit status is 1 if any is a problem."""
    findings = []
    for examine in (versions, settings, start_up, triton_cache, other_patchers, device_and_kernel):
        for finding in examine():
            print(f"{finding.level:8}{finding.subject:16}{finding.text}", flush=True)
            if finding.remedy:
                print(f"{'':24}-> {finding.remedy}", flush=True)
            findings.append(finding)
    print(f"\n{conclusion(findings)}")
    return int(any(finding.level == "problem" for finding in findings))


def conclusion(findings: list[Finding]) -> str:
    """A missing GPU is not a fault of the installation, which may be checked on a login node or in an image's build."""
    problems = sum(finding.level == "problem" for finding in findings)
    if any(finding.text == NO_GPU for finding in findings):
        rest = f"{problems} problem(s) found" if problems else "The rest of the installation works"
        return f"{rest}. There is no GPU, so nothing will be faster on this machine."
    return f"{problems} problem(s) found." if problems else "No problems found."


def versions() -> Iterator[Finding]:
    yield Finding("ok", "liger-autopatch", __version__)
    yield Finding("ok", "python", f"{platform.python_version()} at {sys.executable}")
    for name in ("torch", "triton", "transformers", "wrapt"):
        version, least = _version(name), _lower_bound(name)
        if version is None and find_spec(name):  # ROCm's triton, for one, is distributed under another name.
            yield Finding("ok", name, "installed, version unknown")
        elif version is None:
            where = " (it exists for Linux only)" if name == "triton" else ""
            yield Finding("problem", name, "not installed", f"pip install {name}{where}")
        elif _release(version) < _release(least):
            yield Finding("problem", name, f"{version} is older than {least}", f"pip install '{name}>={least}'")
        else:
            yield Finding("ok", name, version)
    for name in ("peft", "accelerate", "trl", "bitsandbytes", "deepspeed"):
        if version := _version(name):
            yield Finding("ok", name, version)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _lower_bound(distribution: str) -> str:
    requirements = metadata.requires("liger-autopatch") if _version("liger-autopatch") else None
    match = re.search(rf"^{distribution}>=([\d.]+)", "\n".join(requirements or []), re.MULTILINE)
    return match[1] if match else "0"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def settings() -> Iterator[Finding]:
    try:
        kernels = Settings.from_environment().kernels
    except ValueError as error:
        yield Finding("problem", "settings", str(error), "correct that variable, or unset it")
        return
    if kernels:
        yield Finding("ok", "settings", f"LIGER_KERNELS selects {', '.join(sorted(kernels))}")
    else:
        remedy = "start your script with LIGER_KERNELS=all or with liger-run"
        yield Finding("note", "settings", "LIGER_KERNELS is off in this shell", remedy)


def start_up() -> Iterator[Finding]:
    """Ask a fresh interpreter, without the help that `liger-run` gives, whether the hook is there."""
    path = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != BOOTSTRAP]
    environment = {**os.environ, "LIGER_KERNELS": "all", "PYTHONPATH": os.pathsep.join(path)}
    question = "import sys; sys.exit('liger_autopatch.hook' not in sys.modules)"
    if subprocess.run([sys.executable, "-c", question], env=environment, capture_output=True).returncode == 0:
        yield Finding("ok", "start-up", "liger_autopatch.pth is active in this interpreter")
    else:
        yield Finding(
            "problem",
            "start-up",
            "liger_autopatch.pth is not active in this interpreter, so LIGER_KERNELS alone does nothing",
            "install with pip into this environment, without --target; or start your script with liger-run",
        )


def triton_cache() -> Iterator[Finding]:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    cache = os.path.abspath(os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache"))
    nearest = next(folder for folder in (Path(cache), *Path(cache).parents) if os.path.exists(folder))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        remedy = "set TRITON_CACHE_DIR to a folder that you can write to"
        yield Finding("problem", "triton cache", f"cannot write to {cache}: {error.strerror}", remedy)
    else:
        yield Finding("ok", "triton cache", cache)


def other_patchers() -> Iterator[Finding]:
    installed = {name: how for name, (_, how) in PATCHERS.items() if how and find_spec(name)}
    for name, how in installed.items():
        text = f"{name} is installed; code that it replaces is left to it, and reported"
        yield Finding("note", "other patchers", text, f"to get these kernels there instead, {how}")
    if not installed:
        yield Finding("ok", "other patchers", "none installed")


def device_and_kernel() -> Iterator[Finding]:
    try:
        import torch
    except Exception as error:
        yield Finding("problem", "GPU", f"torch cannot be imported: {error}", "reinstall torch")
        return
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            yield Finding("ok", "GPU", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {gpu.major}.{gpu.minor}")
        if os.environ.get("TRITON_INTERPRET") == "1":
            yield Finding("problem", "GPU", "TRITON_INTERPRET=1 makes every kernel very slow", "unset TRITON_INTERPRET")
    else:
        has_gpu_build = torch.version.cuda or torch.version.hip
        remedy = "check the driver and CUDA_VISIBLE_DEVICES" if has_gpu_build else "install torch for CUDA or ROCm"
        yield Finding("note", "GPU", NO_GPU, f"if there is one, {remedy}")
        os.environ["TRITON_INTERPRET"] = "1"
    yield _try_kernel("cuda" if on_gpu else "cpu")


def _try_kernel(device: str) -> Finding:
    try:
        import torch

        from liger_autopatch.core import runtime
        from liger_autopatch.kernels import rms_norm

        x = torch.linspace(-2, 3, 4 * 96, device=device).view(4, 96).requires_grad_()
        weight = torch.linspace(0.5, 1.5, 96, device=device).requires_grad_()
        runtime.require_launchable(x, weight)  # Otherwise rms_norm would quietly compute in PyTorch.
        outputs = rms_norm(x, weight, 1e-6), torch.nn.functional.rms_norm(x, (96,), weight, 1e-6)
        ours, theirs = ((y, *torch.autograd.grad(y.square().sum(), (x, weight))) for y in outputs)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        remedy = "Triton needs a C compiler, Python's headers, a writable cache, and the release that your torch pins"
        return Finding("problem", "kernel", f"rms_norm failed: {cause}", remedy)
    how = "runs in Triton's interpreter" if runtime.INTERPRETED else "compiles, runs on the GPU"
    return Finding("ok", "kernel", f"rms_norm {how} and matches PyTorch, forward and backward")
