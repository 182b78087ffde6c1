"""The `liger-run` command."""

from .options import main

__all__ = ["main"]
