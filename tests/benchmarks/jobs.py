"""Jobs for the harness's tests."""

import fcntl
import os
import time
from pathlib import Path

import torch

from benchmarks.harness.stages import wait_for_next_stage


def stages(log, name):
    for stage in ("prepare", "warm", "measure"):
        with open(log, "a") as file:
            file.write(f"{stage} {name}\n")
        if stage != "measure":
            yield
    return os.getpid()


def variable(name):
    return os.environ.get(name)


def prepare_until(flag, pid_file):
    Path(pid_file).write_text(str(os.getpid()))
    while not Path(flag).exists():
        time.sleep(0.01)
    yield
    yield


def states_of_neighbour(flag, pid_file):
    """Whether the other process is stopped while this one warms up, and while it measures."""

    def stopped():
        return Path(f"/proc/{Path(pid_file).read_text()}/stat").read_text().rpartition(")")[2].split()[0] == "T"

    while not Path(pid_file).exists() or not Path(pid_file).read_text():
        time.sleep(0.01)
    yield
    while os.environ.get("LIGER_KERNELS") and not stopped():  # A signal takes a moment to arrive.
        time.sleep(0.01)
    while_warming = stopped()
    yield
    while not stopped():  # the job times out if it never is
        time.sleep(0.01)
    Path(flag).touch()
    return while_warming, True


def hang():
    yield
    time.sleep(1000)


def die():
    os._exit(3)


def fail():
    raise KeyError("lost")


def out_of_memory(flag=None):
    """Only the first time, if there is a flag file to remember by."""
    if flag is None or not Path(flag).exists():
        if flag:
            Path(flag).touch()
        raise torch.OutOfMemoryError("CUDA out of memory")
    return "fitted"


def lock_states(path):
    """Whether another process holds the lock in each stage, which this job ends without a `yield`."""
    states = []
    for stage in range(3):
        if stage:
            wait_for_next_stage()
        with open(path, "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                states.append(True)
            else:
                states.append(False)
    return states
