"""Triton's interpreter accepts code that its compiler rejects."""

import sys

import pytest

from tests.kernels.launches import every_kernel
from tests.support.processes import REPOSITORY, output_of


@pytest.mark.parametrize("target", ["sm_90", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sm_80", "gfx942"))])
def test_every_kernel_compiles(target):
    output = output_of(sys.executable, "-m", "tests.kernels.compile_ahead", target, cwd=REPOSITORY, TRITON_INTERPRET=0)
    compiled = {line.split()[2] for line in output.splitlines() if line.startswith(f"compiled {target} ")}
    names = [kernel.name for kernel in every_kernel()]
    assert len(names) == len(set(names)), "kernels are told apart by name"
    assert compiled and compiled == set(names)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90", "gfx942"])
def test_every_tiling_fits_shared_memory(target):
    command = (sys.executable, "-m", "tests.kernels.compile_ahead", "--tilings", target)
    output = output_of(*command, cwd=REPOSITORY, TRITON_INTERPRET=0)
    assert output.count(f"{target} attention_forward") >= 8 and output.count(f"{target} scan_backward") == 30
