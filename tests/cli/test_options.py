import os
import sys
import types

import pytest

from liger_autopatch import hook
from liger_autopatch.cli import main
from liger_autopatch.config import ALIASES, KERNELS


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    monkeypatch.setattr(os, "execve", lambda *arguments: pytest.fail(f"started {arguments[1]}"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    (tmp_path / "train.sh").touch()


def test_list_names_every_kernel_and_alias(capsys):
    assert main(["--list"]) == 0
    first_words = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert first_words >= {*KERNELS, *ALIASES}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "name a script"),
        ("-m", 2, "name a script"),
        ("-k", 2, "expected one argument"),
        ("-k --strict train.py", 2, "expected one argument"),
        ("-k rmsnorm train.py", 2, "did you mean 'rms_norm'"),
        ("--report missing/r.json train.py", 2, "there is no folder"),
        ("--report train.py", 2, "names a Python script"),
        ("--verify train.py", 2, "expected a whole number"),
        ("--verify -1 train.py", 2, "expected a whole number"),
        ("--steps 3 train.py", 2, "--steps belongs to --compare"),
        ("--compare --steps 0 train.py", 2, "at least 1"),
        ("--compare -k off train.py", 2, "names no kernel"),
        ("--trust-remote-code train.py", 2, "belongs to --check"),
        ("--list train.py", 2, "run no program"),
        ("--list --doctor", 2, "not allowed with"),
        ("--epochs 3 train.py", 2, "unrecognized arguments: --epochs"),
        ("missing.py", 2, "there is no script 'missing.py'"),
        ("--compare missing.py", 2, "there is no script 'missing.py'"),
        ("train.sh", 126, "put its interpreter first"),
        ("no-such-command", 127, "there is no command 'no-such-command'"),
    ],
)
def test_a_mistake_is_explained_and_nothing_runs(capsys, arguments, status, message):
    with pytest.raises(SystemExit) as stopped:
        main(arguments.split())
    assert stopped.value.code == status
    assert message in capsys.readouterr().err


def test_a_bad_inherited_variable_is_refused_at_the_start(capsys):
    os.environ["LIGER_REPORT"] = "missing/r.json"
    with pytest.raises(SystemExit):
        main(["train.py"])
    assert "LIGER_REPORT: cannot write" in capsys.readouterr().err


def test_check_gets_the_model_the_selection_and_the_trust_flag(monkeypatch):
    calls = []
    check = types.SimpleNamespace(check=lambda *arguments, **keywords: calls.append((arguments, keywords)) or 3)
    monkeypatch.setitem(sys.modules, "liger_autopatch.cli.check", check)
    monkeypatch.setattr(hook, "uninstall", lambda: None)
    assert main(["--check", "org/model", "-k", "rope", "--trust-remote-code"]) == 3
    assert calls == [(("org/model", {"rope"}), {"trust_remote_code": True})]
