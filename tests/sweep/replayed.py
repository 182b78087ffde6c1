"""Trains one model type with `replay` forced on, against eager, on lengths that change at every step."""

import functools
import traceback

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls, pooled_differences
from tests.support.graphs import forced_replay
from tests.support.layouts import packed_batch
from tests.support.models import tiny_batch, tiny_model
from tests.support.reference import fp64_tolerated, precise_copy
from tests.support.steps import MAX_BATCHES
from tests.sweep.batches import reason_of
from tests.sweep.census import Symbol
from tests.sweep.one_model import require_tiny
from tests.sweep.outcome import CRASHED, DIFFERS, NO_STOCK, REPLAYED, SAME, Outcome
from tests.sweep.training import loss_and_gradients

# In the interpreter the other kernels would take hours, and the other checks cover them.
KERNELS = "all" if DEVICE.type == "cuda" else "attention"
LENGTHS = (9, 11, 11, 7)  # The third is captured, whether or not the layer allows bucket padding.
FAULTS = ("its capture failed", "first replay")


def _dense(model, seed):
    return tiny_batch(model, length=LENGTHS[seed % len(LENGTHS)], seed=seed) | {"use_cache": False}


def _trials(model, reference, make_batch, count):
    """Changing the selection frees the graphs, so all of the eager steps come first."""
    batches = [make_batch(model, seed=seed) for seed in range(count)]
    with la.disabled(), fp64_tolerated():
        exact = [loss_and_gradients(reference, batch) for batch in batches]
    activate_afresh(f"{KERNELS},-replay")
    eager = [loss_and_gradients(model, batch) for batch in batches]
    activate_afresh(f"{KERNELS},replay")
    return list(zip([loss_and_gradients(model, batch) for batch in batches], eager, exact, strict=True))[2:]


def _differences(trials):
    """The differences in the step that captures, and in the next, which has another length."""
    return pooled_differences(trials) | pooled_differences(trials[1:])


def _trains(model, make_batch):
    try:
        return loss_and_gradients(model, make_batch(model, seed=0))["loss"].isfinite()
    except Exception:
        return False


def sweep_replayed(model_type, dtype):
    la.deactivate()
    try:
        require_tiny(model_type)
        model = tiny_model(model_type, dtype=dtype).eval()  # The wider reference could not repeat any dropout.
        loss_and_gradients(model, _dense(model, 0))
    except Exception as error:
        return Outcome(model_type, NO_STOCK, " ".join(f"{type(error).__name__}: {error}".split())[:160])
    lines, misses = [], []
    try:
        with forced_replay():
            for make_batch in filter(functools.partial(_trains, model), (_dense, packed_batch)):
                trials = functools.partial(_trials, model, precise_copy(model), make_batch)
                differences = _differences(trials(len(LENGTHS))) and _differences(trials(2 + MAX_BATCHES))
                lines += [f"{make_batch.__name__}, {name}: {problem}" for name, problem in differences.items()]
                reason = reason_of("replay")
                lines += [reason] * any(fault in reason for fault in FAULTS)
                misses.append(None if kernel_calls(la.report())["replay"] else reason)
    except Exception:
        return Outcome(model_type, CRASHED, traceback.format_exc(limit=-8))
    symbol = Symbol(REPLAYED, type(model).__module__, type(model).__name__)
    miss = misses[0] if misses else "its loss is not finite"
    return Outcome(model_type, DIFFERS if lines else SAME, "\n".join(lines), misses={symbol: miss})
