"""Markdown tables, padded so that they also read well in a terminal."""

import re
from collections.abc import Sequence

FAILURES = {"oom": "out of memory", "timeout": "out of time", "error": "failed"}


def escape(text: str) -> str:
    return re.sub(r"([\\|`*<>\[\]&])", r"\\\1", text)


def number(value: float | None, decimals: int = 2) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[escape(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    lines.insert(1, "|" + "|".join("-" * (width + 2) for width in widths) + "|")
    return "\n".join(lines)
