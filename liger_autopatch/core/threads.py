"""Runs work apart from the caller's thread-local torch state."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def in_fresh_thread(work: Callable[[], T]) -> T:
    """Returns or raises what `work` does, which sees none of the caller's modes, autocast or saved-tensor hooks."""
    # A ThreadPoolExecutor would refuse the work in a job whose main thread has ended.
    results: list[T] = []
    errors: list[BaseException] = []
    finished = threading.Event()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finished.set()

    thread = threading.Thread(target=run, name="liger-autopatch")
    thread.start()
    try:
        finished.wait()
    finally:
        thread.join()  # After Ctrl-C too, since the caller may undo state that the work still needs.
    if errors:
        raise errors.pop()  # Left in the list, it would form a reference cycle that keeps the work's tensors alive.
    return results[0]
