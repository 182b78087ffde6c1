"""The results file: one CSV row for each measured value."""

import csv
import dataclasses
import io
import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

DEFAULT_PATH = Path(__file__).with_name("results.csv")
KEY = ("kernel", "provider", "mode", "metric", "size", "configuration", "gpu")
STATUSES = ("ok", "oom", "timeout", "error")
# A spreadsheet runs a cell that starts with one of these. The apostrophe is the escape, so it is escaped too.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


@dataclasses.dataclass(frozen=True)
class Row:
    kernel: str
    provider: str
    mode: str
    metric: str
    size: str
    configuration: str
    gpu: str
    value: float | None = None
    status: str = "ok"
    note: str = ""
    torch: str = ""
    triton: str = ""
    transformers: str = ""
    liger_kernel: str = ""
    liger_autopatch: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(getattr(self, column) for column in KEY)


COLUMNS = tuple(field.name for field in dataclasses.fields(Row))


def read(path: Path) -> list[Row]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)  # spreadsheets save any of these
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    rows: dict[tuple[str, ...], Row] = {}
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if not any(cells):
                continue
            if not header:
                header = _parse_header(cells)
                continue
            row = _parse_row(header, cells)
            if rows.setdefault(row.key, row) is not row:
                raise ValueError(f"an earlier line has the same key ({', '.join(row.key)}); delete one of them")
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    return list(rows.values())


def read_by_gpu(path: Path) -> dict[str, list[Row]]:
    by_gpu: dict[str, list[Row]] = {}
    for row in read(path):
        by_gpu.setdefault(row.gpu, []).append(row)
    if not by_gpu:
        raise ValueError(f"{path} holds no results; `python -m benchmarks` measures them")
    return by_gpu


def save(path: Path, new: Iterable[Row], replace: bool = False) -> int:
    """Adds rows. Returns how many were left out because their key is taken and `replace` is false."""
    rows = {row.key: row for row in read(path)} if path.exists() else {}
    left_out = 0
    for row in new:
        if row.key in rows and not replace:
            left_out += 1
        else:
            rows[row.key] = row
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_format(getattr(row, column)) for column in COLUMNS] for row in rows.values())
    _write_atomically(path.resolve(), text.getvalue())
    return left_out


def _parse_header(cells: list[str]) -> list[str]:
    header = [cell.lower() for cell in cells]
    if missing := [column for column in COLUMNS if column not in header]:
        raise ValueError(f"expected the header, with a column {missing[0]!r}, but found {','.join(cells)[:200]!r}")
    if extra := [name for index, name in enumerate(header) if name not in COLUMNS or name in header[:index]]:
        raise ValueError(f"the column {extra[0]!r} is unknown or repeated; delete it")
    return header


def _parse_row(header: list[str], cells: list[str]) -> Row:
    if len(cells) != len(header):
        raise ValueError(f"expected {len(header)} cells, found {len(cells)}")
    fields = {column: cell.removeprefix("'") for column, cell in zip(header, cells, strict=True)}
    if empty := [column for column in KEY if not fields[column]]:
        raise ValueError(f"{empty[0]} is empty")
    if fields["status"] not in STATUSES:
        raise ValueError(f"the status {fields['status']!r} is none of {', '.join(STATUSES)}")
    text = fields.pop("value")
    return Row(value=_parse_value(text) if text or fields["status"] == "ok" else None, **fields)


def _parse_value(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"the value {text!r} is not a number; write it like 1234.5")
    return value


def _format(cell: str | float | None) -> str:
    if isinstance(cell, str):
        cell = " ".join(cell.split())
        return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell
    return "" if cell is None else f"{cell:.6g}"


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".results-") as folder:
        draft = Path(folder, path.name)
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, path)
