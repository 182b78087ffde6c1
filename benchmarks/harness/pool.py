"""Starts, pauses and ends the processes that run jobs."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.harness.jobs import Job, Outcome

OUR_VARIABLES = ("LIGER_KERNELS", "LIGER_REPORT", "LIGER_VERIFY", "TRITON_INTERPRET")
DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # torch.cuda.is_available() then leaves CUDA uninitialised
    "TORCHINDUCTOR_COMPILE_THREADS": "3",  # many jobs compile at once
    "LIGER_LOG": "quiet",
    "HF_HUB_OFFLINE": "1",  # TRL would otherwise send the Hub a usage report, and bitsandbytes fetch a kernel.
    "LIGER_FUSED_MOE_AUTOTUNE": "0",  # liger-kernel's own switch: its search takes minutes
}


class Worker:
    """One job's process. `outcome` is set once it has ended."""

    def __init__(self, job: Job, connection: Connection) -> None:
        self.job = job
        self.connection = connection
        self.pid: int | None = None
        self.waiting = False
        self.outcome: Outcome | None = None

    def wait(self, seconds: float) -> bool:
        """Whether the job reached its next `yield`, or its end, in time."""
        end = time.monotonic() + seconds
        while not self.waiting and self.outcome is None:
            if not self.connection.poll(max(0.0, end - time.monotonic())):
                return False
            try:
                message = self.connection.recv()
            except (EOFError, OSError):
                message = Outcome("error", note="the process died")
            if isinstance(message, int):
                self.pid = message
            elif message is None:
                self.waiting = True
            else:
                self.end(message)
        return True

    def proceed(self) -> None:
        if self.waiting and self.outcome is None:
            self.waiting = False
            with contextlib.suppress(OSError):  # wait() reports a process that died
                self.connection.send(None)

    def signal(self, number: int) -> None:
        if self.pid is not None and self.outcome is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def end(self, outcome: Outcome) -> None:
        if self.outcome is not None:
            return
        self.signal(signal.SIGKILL)
        self.outcome = outcome
        self.connection.close()
        if outcome.status != "ok":
            self.wait_until_gone()

    def wait_until_gone(self) -> None:
        """Its GPU memory is free only then."""
        end = time.monotonic() + 10
        with contextlib.suppress(ProcessLookupError):
            while self.pid is not None and time.monotonic() < end:
                os.kill(self.pid, 0)
                time.sleep(0.02)


class Pool:
    """One fork server for each value of LIGER_KERNELS, which is therefore set from the interpreter's start."""

    def __init__(self, modules: Sequence[str], selections: Iterable[str | None] = (), tiny: bool = False) -> None:
        self.workers: list[Worker] = []
        self.servers = {selection: start_server(modules, selection, tiny) for selection in {None, *selections}}

    def start(self, job: Job) -> Worker:
        ours, theirs = socket.socketpair()
        worker = Worker(job, Connection(ours.detach()))
        worker.connection.send(job)
        with theirs, contextlib.suppress(OSError):  # wait() reports a server that died
            socket.send_fds(self.servers[job.selection][1], [b"j"], [theirs.fileno()])
        self.workers.append(worker)
        return worker

    def running(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.outcome is None]

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.running():
            worker.wait(0)
            worker.end(Outcome("skipped"))
        for process, requests in self.servers.values():
            requests.close()
            process.kill()
            process.wait()


def start_server(modules: Sequence[str], selection: str | None, tiny: bool) -> tuple[subprocess.Popen, socket.socket]:
    environment = DEFAULTS | {name: value for name, value in os.environ.items() if name not in OUR_VARIABLES}
    checkout = str(Path(__file__).resolve().parents[2])
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))
    if selection is not None:
        environment["LIGER_KERNELS"] = selection
    if tiny:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "benchmarks.harness.server", "serve", str(theirs.fileno()), *modules]
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]), ours
