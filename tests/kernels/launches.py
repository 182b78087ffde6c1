"""Which Triton kernels really ran."""

import contextlib
from unittest import mock

from liger_autopatch.kernels import runtime


@contextlib.contextmanager
def recorded_launches():
    """A list that gains a kernel's name each time it is launched, without error, on a grid that is not empty."""
    names, launch = [], runtime.Kernel.__call__

    def spy(kernel, grid, *arguments, **options):
        launch(kernel, grid, *arguments, **options)
        if all(grid):
            names.append(kernel.name)

    with mock.patch.object(runtime.Kernel, "__call__", spy):
        yield names
