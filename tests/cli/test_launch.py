import json
import signal
import subprocess
import sys
import venv

import pytest
import wrapt

from tests.support.processes import LIGER_RUN, clean_environment, output_of, run, search_path, write_files

SHOW = """
    import json, os, sys
    print(json.dumps({
        "arguments": sys.argv[1:],
        "hooked": "liger_autopatch.hook" in sys.modules,
        "path": sys.path,
        "variables": {name: value for name, value in os.environ.items() if name.startswith("LIGER_")},
    }))
"""


@pytest.fixture
def show(tmp_path):
    write_files(tmp_path, {"show.py": SHOW})
    return lambda *arguments, **variables: json.loads(output_of(*LIGER_RUN, *arguments, cwd=tmp_path, **variables))


@pytest.mark.parametrize("target", [["show.py"], ["-m", "show"], [sys.executable, "show.py"], ["--", "show.py"]])
def test_the_program_gets_its_arguments_untouched(show, target):
    arguments = ["-k", "--strict", "--", "--help", "two words", "$HOME; *", ""]
    seen = show(*target, *arguments)
    assert seen["arguments"] == arguments
    assert seen["hooked"]
    assert seen["variables"] == {"LIGER_KERNELS": "all"}


@pytest.mark.parametrize(
    ("options", "inherited", "expected"),
    [
        (["-k", "rope"], "misspelt", "rope"),
        (["-k", "-rope"], "lora", "-rope"),
        (["-k", "rope", "--kernels=mlp"], "", "rope,mlp"),
        ([], "lora", "lora"),
        ([], "off", "off"),
        ([], "", "all"),
    ],
)
def test_the_selection_comes_from_the_option_then_the_variable(show, options, inherited, expected):
    assert show(*options, "show.py", LIGER_KERNELS=inherited)["variables"] == {"LIGER_KERNELS": expected}


def test_options_become_variables(show, tmp_path):
    assert show("--report", "r.json", "--strict", "--verify", "3", "show.py")["variables"] == {
        "LIGER_KERNELS": "all",
        "LIGER_REPORT": str(tmp_path / "r.json"),
        "LIGER_STRICT": "1",
        "LIGER_VERIFY": "3",
    }


def test_the_programs_module_path_is_its_usual_one(show, tmp_path):
    usual = json.loads(output_of(sys.executable, "show.py", cwd=tmp_path))["path"]
    assert show(*LIGER_RUN, "show.py")["path"] == usual


def test_standard_input_and_the_exit_status_pass_through():
    assert run(*LIGER_RUN, sys.executable, "-c", "raise SystemExit(int(input()))", stdin="42").returncode == 42


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGPIPE])
def test_the_program_takes_over_the_process_and_its_signals(sent):
    command = [*LIGER_RUN, "sh", "-c", "echo $$; read line"]
    environment = clean_environment(PYTHONPATH=search_path())
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(sent)
        assert process.wait(timeout=60) == -sent


def test_the_users_sitecustomize_still_runs_once_and_keeps_its_name(tmp_path):
    write_files(tmp_path, {"sitecustomize.py": "import sys; sys.runs = getattr(sys, 'runs', 0) + 1; owner = 'user'"})
    code = "import sys, sitecustomize; print(sys.runs, sitecustomize.owner, 'liger_autopatch.hook' in sys.modules)"
    assert output_of(*LIGER_RUN, sys.executable, "-c", code, PYTHONPATH=search_path(tmp_path)) == "1 user True"


def test_another_interpreter_borrows_the_package_or_says_that_it_cannot(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    site_packages = next((tmp_path / "other").glob("lib/*/site-packages"))
    write_files(site_packages, {"transformers/__init__.py": ""})
    # Keeps only liger-run's own entry, so that the other interpreter does not see this checkout.
    shell = 'PYTHONPATH="${PYTHONPATH%%:*}" "$0" -c "import sys; print(\'liger_autopatch.hook\' in sys.modules)"'
    command = (*LIGER_RUN, "sh", "-c", shell, tmp_path / "other" / "bin" / "python")

    without_wrapt = run(*command, cwd=tmp_path)
    assert without_wrapt.stdout == "False\n"
    assert "liger-autopatch is not installed for" in without_wrapt.stderr

    (site_packages / "wrapt").symlink_to(wrapt.__path__[0])
    assert output_of(*command, cwd=tmp_path) == "True"
