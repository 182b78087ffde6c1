"""Which Triton kernels really ran."""

import contextlib
import importlib
import pkgutil
from unittest import mock

from liger_autopatch import ops
from liger_autopatch.core import quantised, runtime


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
    folders = [pkgutil.walk_packages(package.__path__, f"{package.__name__}.") for package in (ops, quantised)]
    names = [module.name for folder in folders for module in folder]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value for value in values if isinstance(value, runtime.Kernel)}
