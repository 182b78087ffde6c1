import dataclasses
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liger_autopatch import config
from liger_autopatch.config import ALIASES, KERNELS, Settings, parse_selection

ALL = frozenset(KERNELS)
seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.fixture
def environment(monkeypatch):
    for name in [*(name for name in os.environ if name.startswith("LIGER_")), *config._RANK_VARIABLES]:
        monkeypatch.delenv(name, raising=False)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, ALL) for text in ("all", "ALL", "1", "true", "Yes", "on", "'all'", "\u201call\u201d", "all\r\n")),
        *((text, set()) for text in ("", " ", ",;", "0", "False", "no", "OFF", "none", '""', "-all", "off,-rope")),
        ("rms_norm,rope", {"rms_norm", "rope"}),
        (" RMS-Norm ;; rope\tswiglu, ", {"rms_norm", "rope", "swiglu"}),
        ("all,-rope", ALL - {"rope"}),
        ("-rope all", ALL - {"rope"}),
        ("-rope", ALL - {"rope"}),
        ("-rms-norm,-mlp", ALL - {"rms_norm", "swiglu", "geglu"}),
        ("mlp,-geglu", {"swiglu"}),
        ("flce", {"fused_linear_cross_entropy"}),
        ("fast_loss", {"cross_entropy", "fused_linear_cross_entropy"}),
        ("fast_rms_layernorm fast_rope_embeddings fused_lora", {"rms_norm", "rope", "lora"}),
        (["rope", "mlp,lora"], {"rope", "swiglu", "geglu", "lora"}),
        ([], set()),
    ],
)
def test_selection(text, expected):
    assert parse_selection(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rmsnorm", "unknown kernel 'rmsnorm'; did you mean 'rms_norm'"),
        ("all,-rop", "unknown kernel 'rop'; did you mean 'rope'"),
        ("al", "did you mean 'all'"),
        ("xyzzy", "unknown kernel 'xyzzy'. The names are: all, rms_norm"),
        ("all - rope", "'-' stands alone"),
    ],
)
def test_a_mistaken_selection_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        parse_selection(text)


@pytest.mark.parametrize("selection", [None, True, [1], b"all"])
def test_a_selection_must_be_text(selection):
    with pytest.raises(TypeError, match="selected by name"):
        parse_selection(selection)


@st.composite
def spelling(draw, name):
    letters = [draw(st.sampled_from("_-" if letter == "_" else letter + letter.upper())) for letter in name]
    return "".join(letters)


@seeded
@given(st.data(), st.sets(st.sampled_from(list(KERNELS)), min_size=1), st.sets(st.sampled_from(list(KERNELS))))
def test_any_spelling_and_order_selects_the_same_kernels(data, included, excluded):
    items = [data.draw(spelling(name)) for name in sorted(included)]
    items += ["-" + data.draw(spelling(name)) for name in sorted(excluded)]
    text = ""
    for item in data.draw(st.permutations(items)):
        quote = data.draw(st.sampled_from(["", "'", '"']))
        text += quote + item + quote + data.draw(st.text(",; \t\n", min_size=1, max_size=3))
    assert parse_selection(text) == included - excluded


@seeded
@given(st.text() | st.lists(st.sampled_from([*KERNELS, *ALIASES, "all", "off", "-", ",", " ", "'"])).map("".join))
def test_any_text_is_a_selection_or_a_value_error(text):
    try:
        selection = parse_selection(text)
    except ValueError as error:
        assert "unknown kernel" in str(error) or "stands alone" in str(error)
    else:
        assert selection <= set(KERNELS)
        assert parse_selection(selection) == selection


def test_defaults(environment):
    environment(LIGER_LOG="", LIGER_REPORT="")
    assert Settings.from_environment() == Settings(frozenset(), None, "summary", False, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Settings().strict = True


def test_every_variable_is_read(environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment(LIGER_KERNELS="rope", LIGER_REPORT="r.json", LIGER_LOG="DEBUG", LIGER_STRICT="yes", LIGER_VERIFY=" 3")
    assert Settings.from_environment() == Settings(frozenset({"rope"}), str(tmp_path / "r.json"), "debug", True, 3)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("LIGER_KERNELS", "ropes"),
        ("LIGER_LOG", "loud"),
        ("LIGER_STRICT", "maybe"),
        ("LIGER_VERIFY", "-1"),
        ("LIGER_VERIFY", "1.5"),
    ],
)
def test_a_bad_value_is_named_with_its_variable(environment, variable, value):
    environment(**{variable: value})
    with pytest.raises(ValueError, match=f"{variable}: .*'{value}'"):
        Settings.from_environment()


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing/r.json", "there is no folder"),
        ("train.py/r.json", "there is no folder"),
        (".", "names a folder"),
        ("new/", "names a folder"),
        ("train.py", "names a Python script"),
    ],
)
def test_an_unwritable_report_path_is_refused(environment, tmp_path, monkeypatch, path, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    environment(LIGER_REPORT=path)
    with pytest.raises(ValueError, match=f"LIGER_REPORT: cannot write the report .*{cause}"):
        Settings.from_environment()


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_folder_is_refused(tmp_path):
    tmp_path.chmod(0o555)
    with pytest.raises(ValueError, match="no file can be created"):
        config.writable_report_path(str(tmp_path / "r.json"))


def test_checking_the_report_path_keeps_an_earlier_report(tmp_path):
    path = tmp_path / "r.json"
    path.write_text("earlier")
    assert config.writable_report_path(str(path)) == str(path)
    assert path.read_text() == "earlier"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, 0), ({"RANK": 3}, 3), ({"RANK": 0, "SLURM_PROCID": 2}, 0), ({"SLURM_PROCID": 2}, 2), ({"RANK": -1}, 0)],
)
def test_rank(environment, variables, expected):
    environment(**variables)
    assert config.rank() == expected
