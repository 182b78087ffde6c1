"""One decoding workload with one provider, as a job in a process of its own."""

import contextlib
import gc
import math
from collections.abc import Generator
from dataclasses import replace

import torch

import liger_autopatch
from benchmarks.generation import floor
from benchmarks.generation.measurement import NOT_DECODED, Measurement
from benchmarks.generation.script import Generation, Observer, Script
from benchmarks.generation.workloads import NO_CUDNN, WITH_PROCESSOR, Request, Schedule
from benchmarks.harness import device
from benchmarks.operations.timing import bytes_per_ms
from benchmarks.training import providers
from benchmarks.training.cell import SHORT_OF_MEMORY
from benchmarks.training.profiling import Profile, profiled
from benchmarks.training.workloads import Workload

FIRST_TOKENS_OF_EAGER = 3
CHECKED_ROWS = 2  # The first row has no padding, and the second has some.


def decode_calls(provider: str) -> int:
    return providers.kernel_use(provider, may_be_none=True)[0].get("decode", 0)


def compile_notes() -> list[str]:
    """Eager code is never reported as compiled."""
    from torch._dynamo.utils import counters

    if not counters["stats"]["unique_graphs"]:
        raise ValueError("transformers did not compile the model")
    return ["torch.compile ran without CUDA graphs, at least in part"] * bool(counters["inductor"]["cudagraph_skips"])


def profile_tokens(script: Script, timed: Request, count: int) -> Profile:
    """Repeats the timed call up to its middle, where `count` tokens run under the profiler."""
    first = (timed.tokens - count) // 2
    profiles = []
    with contextlib.ExitStack() as profiler:

        def on_token(index: int) -> None:
            if index == first:
                device.synchronize()
                profiles.append(profiler.enter_context(profiled(count, by_name=True)))
            elif index == first + count:
                profiler.close()

        script.generate(replace(timed, tokens=first + count + 1), Observer(on_token))
    return profiles[0]


def check_and_floor(script: Script, generation: Generation, is_ours: bool) -> tuple[float, float]:
    """The last logits' relative distance from those of one stock pass, and the floor in ms at the mean context."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # Every provider gets the same reference, and waits for no plan.
    with liger_autopatch.disabled() if is_ours else contextlib.nullcontext():
        outputs = script.recompute(generation, CHECKED_ROWS)
    expected = outputs.logits[:, -1].float()
    error = ((generation.last_logits[:CHECKED_ROWS] - expected).norm() / expected.norm()).item()
    if not math.isfinite(error):
        raise ValueError(f"the logits' error is {error}")
    contexts = (generation.mask.sum(1) - (generation.tokens + 1) // 2).tolist()
    size = floor.weight_bytes(script.model, script.workload) + floor.cache_bytes(outputs.past_key_values, contexts)
    return error, size / bytes_per_ms()


def measure(workload: Workload, provider: str, schedule: Schedule, profile: bool) -> Generator[None, None, Measurement]:
    is_ours, is_compiled = providers.selection_of(provider) is not None, provider == "compile"
    if provider == NO_CUDNN:
        torch.backends.cuda.enable_cudnn_sdp(False)
    script = Script(workload, is_compiled)
    # The static cache gets its full length at once, since a longer one would be compiled again.
    tokens = schedule.long.tokens if is_compiled else schedule.first_tokens if is_ours else FIRST_TOKENS_OF_EAGER
    first = script.generate(replace(schedule.long, tokens=tokens))
    first_call = (first.start, first.end)
    del first
    device.release_memory()
    yield

    is_fast = is_compiled or decode_calls(provider) > 0
    request = schedule.long if is_fast else schedule.short
    # A slow provider only repeats the prefill, so that cuDNN has met none of the lengths that are timed.
    script.generate(request if is_fast else replace(request, tokens=1))
    gc.collect()  # Otherwise a full collection may fall among the timed tokens.
    yield

    device.reset_peak()
    retries, calls = device.allocator_retries(), decode_calls(provider)
    timed = script.generate(request, Observer() if workload.name == WITH_PROCESSOR else None)
    prefill = timed.prefilled - timed.start
    metrics = {
        "time_ms": 1000 * timed.token_seconds,
        "prefill_ms": 1000 * prefill,
        "peak_gib": device.peak_with_all_graphs_gib(),
        "tokens": request.tokens - 1,
    }
    notes = [SHORT_OF_MEMORY] * (device.allocator_retries() > retries)
    notes += [NOT_DECODED] * (is_ours and decode_calls(provider) == calls)
    notes += compile_notes() if is_compiled else []
    reasons, kernels = providers.kernel_use(provider, may_be_none=True)[1], None
    if profile:
        try:
            kernels = profile_tokens(script, request, schedule.profiled_tokens)
        except (RuntimeError, ValueError) as error:
            notes.append(f"no profile: {error}")
        else:
            metrics |= kernels.idle(timed.token_seconds)
    observed = script.generate(request if is_fast else Request(request.mean_context - 1, 2), Observer())
    metrics["logit_error"], floor_ms = check_and_floor(script, observed, is_ours)
    steady = prefill + (tokens - 1) * timed.token_seconds
    return Measurement(metrics, first_call, steady, floor_ms, reasons, notes, kernels)
