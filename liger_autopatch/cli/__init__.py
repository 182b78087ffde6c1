"""The `liger-run` command."""

from liger_autopatch.cli.options import main

__all__ = ["main"]
