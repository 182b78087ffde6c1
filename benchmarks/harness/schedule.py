"""Shares one GPU between jobs, so that a run takes little longer than its timed parts.

A job has three stages, split by two `yield`s:

1. prepare: beside other jobs, in little GPU memory;
2. warm up: alone on the GPU, while background jobs go on compiling. They pause for ours, as `replay` times the CPU;
3. measure: alone on the machine, with every other job paused.
"""

import contextlib
import fcntl
import math
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.jobs import Job, Outcome
from benchmarks.harness.pool import Pool, Worker

PREPARE_TIMEOUTS = 5  # preparing may take this many times a stage's limit: it shares the CPU, and compiles


@dataclass
class Scheduler:
    pool: Pool
    timeout: float
    deadline: float = math.inf  # on time.monotonic()'s clock
    wave: int = 9  # jobs that prepare at once; each holds a CUDA context until its turn
    lock: Path | None = None  # held through each job's turn, where other programs share the GPU
    locked: bool = field(default=False, init=False)
    pauses: list[tuple[float, float]] = field(default_factory=list, init=False)  # Each is a start and an end.

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        """Every job with its outcome, as they finish."""
        crowded_out = []
        for worker, alone in self.finished_workers(jobs):
            assert worker.outcome is not None
            if worker.outcome.status == "oom" and not alone:
                crowded_out.append(worker.job)
            else:
                yield worker.job, worker.outcome
        for job in crowded_out:  # the waiting jobs' memory may have been the cause
            yield from self.run([job])

    def finished_workers(self, jobs: Sequence[Job]) -> Iterator[tuple[Worker, bool]]:
        alone = len(jobs) == 1
        background = [self.start(job) for job in jobs if job.background]
        background_end = self.clock() + PREPARE_TIMEOUTS * self.timeout
        queue = [job for job in jobs if not job.background]
        while queue or background:
            turns, queue = [self.start(job) for job in queue[: self.wave]], queue[self.wave :]
            wave_end = self.clock() + PREPARE_TIMEOUTS * self.timeout
            for worker in turns:
                self.wait(worker, wave_end - self.clock())
            while True:
                # A background job goes as soon as it is ready, as it may hold GPU memory that later jobs need.
                for worker in list(background):
                    if self.clock() > background_end or time.monotonic() > self.deadline:
                        self.wait(worker, 0)
                    if worker.wait(0 if turns else 0.05):
                        background.remove(worker)
                        turns.insert(0, worker)
                if not turns:
                    break
                worker = turns.pop(0)
                with self.gpu_to_ourselves() if worker.outcome is None else contextlib.nullcontext():
                    self.take_turn(worker)
                yield worker, alone

    @contextlib.contextmanager
    def gpu_to_ourselves(self) -> Iterator[None]:
        if self.lock is None or self.locked:
            yield
            return
        with self.lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self.locked = True
            try:
                yield
            finally:
                self.locked = False

    def start(self, job: Job) -> Worker:
        worker = self.pool.start(job)
        if time.monotonic() > self.deadline:
            worker.end(Outcome("skipped", note="past the deadline"))
        return worker

    def take_turn(self, worker: Worker) -> None:
        if time.monotonic() > self.deadline:
            worker.end(Outcome("skipped", note="past the deadline"))
        with self.others_paused(worker) if worker.job.selection else contextlib.nullcontext():
            worker.proceed()
            self.wait(worker, self.timeout)
        with self.others_paused(worker):
            worker.proceed()
            self.wait(worker, self.timeout)
        worker.end(Outcome("error", note="the job has more than three stages"))

    @contextlib.contextmanager
    def others_paused(self, worker: Worker) -> Iterator[None]:
        others = [other for other in self.pool.running() if other is not worker and not other.wait(0)]
        start = time.monotonic()
        for other in others:
            other.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for other in others:
                other.signal(signal.SIGCONT)
            self.pauses.append((start, time.monotonic()))

    def wait(self, worker: Worker, seconds: float) -> None:
        left = self.deadline - time.monotonic()
        if not worker.wait(min(seconds, left)):
            worker.end(Outcome("skipped", note="past the deadline") if left < seconds else Outcome("timeout"))

    def clock(self) -> float:
        """Seconds in which jobs could prepare."""
        return self.unpaused_seconds(0, time.monotonic())

    def unpaused_seconds(self, start: float, end: float) -> float:
        """How long a job that was preparing between these times could run."""
        return end - start - sum(max(0.0, min(end, until) - max(start, since)) for since, until in self.pauses)
