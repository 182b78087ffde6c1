import pytest

from examples.train import read_text

TEXT = "Caf\u00e9 au lait\nline two"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes(f"{TEXT}\n".replace("\n", newline).encode(encoding))
    assert read_text(path, "utf-8-sig") == TEXT


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", TEXT), ("utf-16", TEXT), ("utf-16-le", "plain")])
def test_another_encoding_is_asked_for_and_not_guessed(tmp_path, encoding, text):
    path = tmp_path / "text.txt"
    path.write_bytes(text.encode(encoding))
    with pytest.raises(SystemExit, match=f"--encoding {encoding}"):
        read_text(path, "utf-8-sig")
    assert read_text(path, encoding) == text


def test_a_missing_or_empty_file_is_named(tmp_path):
    path = tmp_path / "text.txt"
    with pytest.raises(SystemExit, match="cannot read"):
        read_text(path, "utf-8-sig")
    path.write_text(" \n")
    with pytest.raises(SystemExit, match="holds no text"):
        read_text(path, "utf-8-sig")
