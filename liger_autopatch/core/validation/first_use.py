"""On a GPU or a Triton that this package has not been validated on, checks each kernel variant before its first use.

An operation describes each call as a sample: small random inputs that launch the same variants. The first call with a
new sample waits for its verdict, a pass or a failure, from the cache or from a comparison with the reference. That
happens before the call has any effect, so that after a failure its caller can run stock code.
"""

from __future__ import annotations

import functools
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch

from liger_autopatch.core import _torch, recompute, runtime
from liger_autopatch.core.autograd.records import Gradient
from liger_autopatch.core.runtime import Declined, KernelError
from liger_autopatch.core.threads import in_fresh_thread
from . import verdicts
from .comparison import Sample, Subject, find_fault
from .samples import Arrangement, arrangement_of
from .verdicts import PASSED

P = ParamSpec("P")
T = TypeVar("T")
VALIDATED = {"sm_90 with Triton 3.6", "interpreter"}  # This package's own tests have passed on these.
_IN_CAPTURE = "its kernels have not been checked on this GPU, and cannot be while a CUDA graph is captured"
_NO_MEMORY = "liger-autopatch: there is too little memory to check the {} kernels on this GPU, so they run unchecked"
_known: dict[tuple[str, torch.device, Sample], str] = {}
_lock = threading.Lock()


class FailedCheck(KernelError):
    """A kernel's results differ from its reference's."""


class NotChecked(Declined):
    """A kernel has no verdict, and cannot get one now."""


@functools.cache
def is_validated() -> bool:
    """Whether every visible GPU is one on which kernels need no check."""
    if runtime.INTERPRETED:
        return "interpreter" in VALIDATED
    triton = ".".join(runtime.TRITON_VERSION.split(".")[:2])
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    setups = {f"sm_{major}{minor} with Triton {triton}" for major, minor in capabilities}
    return torch.version.hip is None and setups <= VALIDATED


def may_launch_directly() -> bool:
    """Whether a caller may skip its `Operation`, which serves only autograd and these checks."""
    return not torch.is_grad_enabled() and is_validated()


def _compare(subject: Subject, sample: Sample, device: torch.device) -> str | None:
    """Runs `find_fault` in a new thread, which has none of the caller's modes, hooks or checkpointed region."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def work() -> str | None:
        if stream is not None:  # The device is not restored afterwards, since that would create a context on GPU 0.
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
        with torch.autograd.set_multithreading_enabled(False):  # Autograd's own thread may be waiting for this one.
            return find_fault(subject, sample, device)

    return in_fresh_thread(work)


def _check(subject: Subject, sample: Sample, device: torch.device, key: str) -> str:
    where = f"on {verdicts.gpu_name(device)} with Triton {runtime.TRITON_VERSION}"
    try:
        fault = _compare(subject, sample, device)
    except torch.OutOfMemoryError as error:  # Stock code needs more memory than the kernels, so it is no fallback.
        traceback.clear_frames(error.__traceback__)  # They hold the sample's tensors.
        warnings.warn(_NO_MEMORY.format(subject.name), stacklevel=1)
        return PASSED
    except Exception as error:  # This is not cached, since the cause may be temporary.
        return f"the {subject.name} kernels could not be checked {where}\n{type(error).__name__}: {error}"
    verdict = PASSED if fault is None else f"the {subject.name} kernels failed their check {where}: {fault}"
    verdicts.store(device, key, verdict)
    return verdict


def _first_verdict(subject: Subject, sample: Sample, device: torch.device) -> str:
    key = repr((subject.name, sample))
    if (verdict := verdicts.load(device, key)) is not None:
        return verdict
    if device.type != "cuda":
        return _check(subject, sample, device, key)
    if torch.cuda.is_current_stream_capturing():
        return _IN_CAPTURE
    with runtime.allowing_syncs():
        verdict = _check(subject, sample, device, key)
        runtime.empty_cache()  # The check's cached blocks would fragment the job's memory.
    return verdict


def _verdict(subject: Subject, sample: Sample, device: torch.device) -> str:
    if (verdict := _known.get(key := (subject.name, device, sample))) is None:
        with _lock:
            verdict = _known[key] if key in _known else _first_verdict(subject, sample, device)
            if verdict != _IN_CAPTURE:
                _known[key] = verdict
    return verdict


def require_checked(subject: Subject, spec: object, inputs: tuple) -> Sample | None:
    """The call's sample, if it launches a kernel. Raises unless that has passed, forward and backward."""
    if (described := subject.sampler.describe(spec, inputs)) is None:
        return None
    device = subject.sampler.device(spec, inputs)
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    sample = Sample(*described, autocast, _torch.allows_tf32(), torch.is_grad_enabled())
    verdict = recompute.decide_by(require_checked, _verdict, subject, sample, device)
    if verdict:
        raise (NotChecked if verdict == _IN_CAPTURE else FailedCheck)(verdict)
    return sample


def passes_backward(subject: Subject, sample: Sample, grads: Sequence[Gradient]) -> bool:
    """Gradients that are missing or strided select other variants than forward foresaw, so those are checked now.

    After a failure this pass must use the reference, and the next call in forward is refused.
    """
    gradients = tuple([None if grad is None else arrangement_of(grad) for grad in grads])
    if gradients.count(Arrangement()) == len(grads):
        return True
    device = next(grad for grad in grads if grad is not None).device
    verdict = _verdict(subject, sample._replace(gradients=gradients), device)
    if verdict in (PASSED, _IN_CAPTURE):  # In a capture, the verdict on contiguous gradients must suffice.
        return True
    _known[subject.name, device, sample] = verdict
    return False


def or_reference(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a public function that asks `can_launch` compute its reference where a check refuses its kernels."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except NotChecked:
            pass
        except FailedCheck as failure:
            warnings.warn(f"liger-autopatch: using PyTorch: {failure}", stacklevel=1)
        with runtime.without_kernels():
            return function(*args, **kwargs)

    return call
