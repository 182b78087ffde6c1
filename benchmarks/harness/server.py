"""Imports the libraries once, then forks a process for each job.

A job is a function or a generator. At each `yield` it waits until the scheduler lets it go on.
"""

import importlib
import inspect
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from benchmarks.harness import stages
from benchmarks.harness.jobs import Outcome, failure


def run_job(descriptor: int) -> NoReturn:
    connection = stages.scheduler = Connection(descriptor)
    try:
        connection.send(os.getpid())
        job = connection.recv()
        os.environ.update(job.environment)
        module, _, name = job.function.partition(":")
        value = getattr(importlib.import_module(module), name)(*job.arguments)
        if inspect.isgenerator(value):
            try:
                while True:
                    next(value)
                    stages.wait_for_next_stage()
            except StopIteration as finished:
                value = finished.value
        connection.send(Outcome("ok", value))
    except Exception as error:
        outcome = failure(error)
        if outcome.status == "error" and not isinstance(error, (EOFError, ValueError)):
            traceback.print_exc()
        connection.send(outcome)
    finally:
        sys.stdout.flush()
        os._exit(0)


def can_fork() -> bool:
    """A forked process cannot use CUDA if an import has initialised it here."""
    import torch

    pid = os.fork()
    if pid == 0:
        try:
            if torch.cuda.is_available():
                torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def serve(descriptor: int, modules: list[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    reuse_imports = can_fork()
    if not reuse_imports:
        print("An import initialised CUDA, so each job imports the libraries again.", file=sys.stderr)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=descriptor)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)  # Pausing or ending a job must reach its compiler's subprocesses too.
            if reuse_imports:
                run_job(descriptors[0])
            os.set_inheritable(descriptors[0], True)
            os.execv(sys.executable, [sys.executable, "-m", "benchmarks.harness.server", "job", str(descriptors[0])])
        os.close(descriptors[0])
    os._exit(0)


def main() -> None:
    role, descriptor, *modules = sys.argv[1:]
    if os.environ.get("LIGER_KERNELS"):
        # What the .pth line does, for a checkout that is not installed.
        importlib.import_module("liger_autopatch.hook").start()
    if role == "job":
        run_job(int(descriptor))
    serve(int(descriptor), modules)


if __name__ == "__main__":
    main()
