"""Work in a fresh thread sees none of the caller's torch state, and ends as a plain call would."""

import signal
import threading
import time
import weakref

import pytest
import torch

from liger_autopatch.core.threads import in_fresh_thread
from liger_autopatch.core.tracing.isolation import collector_paused


def test_the_work_sees_none_of_the_callers_modes():
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        result = in_fresh_thread(lambda: torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2))
    assert (result.requires_grad, result.dtype, result.device.type) == (True, torch.float32, "cpu")


def test_an_error_reaches_the_caller_and_keeps_no_tensor_alive():
    held = []

    def fail():
        tensor = torch.ones(1)
        held.append(weakref.ref(tensor))
        raise SystemExit("stop")

    with collector_paused():
        with pytest.raises(SystemExit, match="stop"):
            in_fresh_thread(fail)
        assert held[0]() is None


def test_an_interrupt_waits_for_the_work():
    caller, ended = threading.get_ident(), []

    def work():
        time.sleep(0.5)
        signal.pthread_kill(caller, signal.SIGUSR1)
        time.sleep(0.2)
        ended.append(True)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            in_fresh_thread(work)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert ended
