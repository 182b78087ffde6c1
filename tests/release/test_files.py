"""A report and a benchmark CSV that the release wrote mean today what they meant then."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

from benchmarks import merge, results, tables
from tests.release import FIXTURES
from tests.release.reported_job import OPTIONS
from tests.support.processes import LIGER_RUN, output_of

RELEASED_CSV = FIXTURES / "results.csv"


def rows_by_key(report):
    return {(row["module"], row["name"], row["kernel"]): row for row in report["symbols"]}


def test_the_same_job_reports_every_field_of_the_released_report(tmp_path):
    output_of(*LIGER_RUN, *OPTIONS, "--report", tmp_path / "report.json", "-m", "tests.release.reported_job")
    old, new = (json.loads((folder / "report.json").read_text("utf-8")) for folder in (FIXTURES, tmp_path))
    assert (new["version"], new["selected"]) == (old["version"], old["selected"])
    for key, old_row in rows_by_key(old).items():
        new_row = rows_by_key(new)[key]
        # Prose may be reworded, and an error depends on the machine, but each is null exactly where it was.
        assert {name: type(new_row[name]) for name in old_row} == {name: type(old_row[name]) for name in old_row}
        for count in ("kernel_calls", "stock_calls", "verified_calls"):
            assert new_row[count] == old_row[count], (key, count)
        if old_row["max_error"] is not None:
            assert 0 <= new_row["max_error"] < 100 * old_row["max_error"], f"{key}: the error has another unit"
    reasons = {row["name"]: row["reason"] for row in new["symbols"] if row["reason"]}
    assert "float64" in reasons["MistralRMSNorm"] and "mish" in reasons["MistralMLP"]


def released_cells():
    with RELEASED_CSV.open(encoding="utf-8", newline="") as file:
        return [record | {"value": float(record["value"])} for record in csv.DictReader(file)]


def cells_of(rows):
    columns = released_cells()[0]
    return [{column: getattr(row, column) for column in columns} for row in rows]


def test_the_released_csv_loads_whole():
    rows = results.read(RELEASED_CSV)
    assert cells_of(rows) == released_cells()
    assert {"gated_epilogue", "softmax_epilogue"} <= {row.kernel for row in rows}, "no command writes these any more"


def table_figures(text):
    """Each cell as (its row's label, its column, its text). Targets belong to the code, not to the file."""
    figures = set()
    for table in text.split("\n\n"):
        lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if line[:1] == "|"]
        for cells in lines[2:]:
            figures |= {(cells[0], *pair) for pair in zip(lines[0], cells, strict=True)}
    return {figure for figure in figures if figure[1] not in ("Target", "Met")}


def test_the_released_csv_gives_the_released_tables(capsys):
    assert tables.main(["--csv", str(RELEASED_CSV)]) == 0
    released = table_figures((FIXTURES / "tables.md").read_text("utf-8"))
    assert ("llama-1b", "ours", "125.3 / 14.8") in released
    assert released - table_figures(capsys.readouterr().out) == set()


@pytest.mark.parametrize("replacing", [False, True])
def test_the_released_csv_survives_being_added_to(tmp_path, replacing):
    path = tmp_path / "results.csv"
    shutil.copy(RELEASED_CSV, path)
    added = replace(results.read(path)[0], gpu="another GPU", value=1.0)
    assert results.save(path, [added], replacing) == 0
    *kept, last = results.read(path)
    assert (cells_of(kept), last) == (released_cells(), added)


def test_the_released_csv_merges_into_a_new_one(tmp_path):
    assert merge.main([str(RELEASED_CSV), "--csv", str(tmp_path / "new.csv")]) == 0
    assert cells_of(results.read(tmp_path / "new.csv")) == released_cells()
