"""Differentiable operations, one a file, built from the launchers in `kernels`. See `operation.py` for their form."""

from .. import kernels  # noqa: F401  (it exports this package's public functions, so it must start loading first)
