import csv
import os
from dataclasses import replace

import pytest

from benchmarks import merge, results
from tests.benchmarks.rows import step_rows

[ROW] = step_rows("eager", time_ms=177.5)


@pytest.fixture
def path(tmp_path):
    results.save(tmp_path / "results.csv", [ROW])
    return tmp_path / "results.csv"


@pytest.mark.parametrize("column", results.KEY)
def test_a_row_that_differs_in_any_key_column_is_added(path, column):
    other = replace(ROW, **{column: "other"})
    assert results.save(path, [other]) == 0
    assert results.read(path) == [ROW, other]


def test_a_rerun_replaces_only_when_asked(path):
    rerun = replace(ROW, value=1.0, torch="3.0")
    assert results.save(path, [rerun]) == 1
    assert results.read(path) == [ROW]
    results.save(path, [rerun], replace=True)
    assert results.read(path) == [rerun]


@pytest.mark.parametrize("text", ["=1+1", "+a", "-rope", "@SUM(A1)", "'=quoted", "''"])
def test_text_that_a_spreadsheet_would_run_stays_text(path, text):
    row = replace(ROW, provider=text, note=text, value=-2.0)
    results.save(path, [row])
    stored = list(csv.DictReader(path.read_text().splitlines()))[-1]
    assert (stored["provider"], stored["note"], stored["value"]) == (f"'{text}", f"'{text}", "-2")
    assert results.read(path)[-1] == row


@pytest.mark.parametrize("delimiter", [b",", b";", b"\t"])
def test_a_file_saved_by_a_spreadsheet_reads_the_same(path, delimiter):
    saved = b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b",,,\r\n\r\n"
    path.write_bytes(saved.replace(b",", delimiter))
    assert results.read(path) == [ROW]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"Results\n" + data, "line 1: expected the header, with a column 'kernel'"),
        (lambda data: data.replace(b"kernel,", b"kernel,remark,", 1), "line 1: the column 'remark'"),
        (lambda data: data.replace(b"177.5", b"177,5"), "line 2: expected 15 cells, found 16"),
        (lambda data: data.replace(b"177.5", b'"177,5"'), "line 2: the value '177,5' is not a number"),
        (lambda data: data.replace(b"177.5", b"nan"), "line 2: the value 'nan'"),
        (lambda data: data.replace(b"177.5", b""), "line 2: the value ''"),
        (lambda data: data.replace(b",ok,", b",fine,"), "line 2: the status 'fine'"),
        (lambda data: data.replace(b"eager", b""), "line 2: provider is empty"),
        (lambda data: data + data.splitlines()[1], "line 3: an earlier line has the same key"),
        (lambda data: data + b'"step', "line 3: unexpected end of data"),
        (lambda data: data.decode().encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_malformed_file_is_named_and_left_alone(path, damage, message):
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=message):
        results.save(path, [ROW], replace=True)
    assert path.read_bytes() == damaged


def test_an_interrupted_write_loses_nothing(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        results.save(path, [replace(ROW, gpu="other")])
    assert results.read(path) == [ROW]
    assert list(path.parent.iterdir()) == [path]


def test_merging_adds_another_machines_results(path, tmp_path):
    other = replace(ROW, gpu="other")
    results.save(tmp_path / "other.csv", [replace(ROW, value=1.0), other])
    merge.main([str(tmp_path / "other.csv"), "--csv", str(path)])
    assert results.read(path) == [ROW, other]
