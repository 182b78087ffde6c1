"""Which Triton kernels really ran."""

import contextlib
import importlib
import pkgutil
from unittest import mock

from liger_autopatch import kernels
from liger_autopatch.core import runtime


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


def every_kernel():
    """Each `Kernel` that the package defines."""
    names = [module.name for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value for value in values if isinstance(value, runtime.Kernel)}
