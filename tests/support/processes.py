"""Child interpreters that inherit none of the test run's own LIGER_* settings."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
LIGER_RUN = (sys.executable, "-m", "liger_autopatch.cli")


def clean_environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LIGER_")}
    return {**inherited, **{name: str(value) for name, value in variables.items()}}


def search_path(*folders):
    """A PYTHONPATH of `folders`, then this checkout, then whatever the test run was given."""
    return os.pathsep.join([*map(str, folders), str(REPOSITORY), *filter(None, [os.environ.get("PYTHONPATH")])])


def run(*command, cwd=None, stdin="", timeout=600, **variables):
    environment = clean_environment(**{"PYTHONPATH": search_path(), **variables})
    arguments = [str(part) for part in command]
    return subprocess.run(
        arguments, cwd=cwd, env=environment, input=stdin, capture_output=True, text=True, timeout=timeout
    )


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def write_files(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), "utf-8")
    return folder
