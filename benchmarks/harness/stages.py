"""Ends a job's stage from code that cannot `yield`, such as a trainer's callback."""

from multiprocessing.connection import Connection

scheduler: Connection | None = None  # set in a job's own process


def wait_for_next_stage() -> None:
    if scheduler is not None:
        scheduler.send(None)
        scheduler.recv()
