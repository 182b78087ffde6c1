"""Turn `liger-run`'s target into a command, and start it with the hook in place."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import sysconfig
from typing import NoReturn

BOOTSTRAP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")


class LaunchError(Exception):
    """The program cannot be started. `status` is the exit status that a shell or Python would give."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def resolve(target: list[str]) -> list[str]:
    """Scripts and modules run in this interpreter; anything else is a command."""
    name = target[0]
    if name == "-m" or (name.lower().endswith(".py") and os.path.isfile(name)):
        return [sys.executable, *target]
    # The second place serves `.venv/bin/liger-run torchrun ...` in a shell that has not activated the environment.
    if program := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return [program, *target[1:]]
    if name.lower().endswith(".py"):
        raise LaunchError(f"there is no script {name!r} (the working directory is {os.getcwd()})", 2)
    if os.path.exists(name):
        raise LaunchError(
            f"{name!r} is neither a .py file nor a command; put its interpreter first, such as python or bash", 126
        )
    raise LaunchError(f"there is no command {name!r} on PATH", 127)


def environment() -> dict[str, str]:
    """This process's environment, with our `sitecustomize` first on the path for where `.pth` files are not read."""
    inherited = os.environ.get("PYTHONPATH", "")
    others = [entry for entry in inherited.split(os.pathsep) if entry != BOOTSTRAP] if inherited else []
    return {**os.environ, "PYTHONPATH": os.pathsep.join([BOOTSTRAP, *others])}


def replace_process(command: list[str]) -> NoReturn:
    """Become `command`, so that its exit status and signals need no forwarding."""
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and exec would pass that on.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment())
    except OSError as error:
        raise cannot_start(command, error) from None


def cannot_start(command: list[str], error: OSError) -> LaunchError:
    return LaunchError(f"cannot start {command[0]!r}: {error.strerror}; if it is a script, check its #! line", 126)
