"""Runs each model type in a worker process, so that one that brings its process down is only one crash."""

import faulthandler
import multiprocessing
import os
import queue
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor

from tests.sweep.outcome import BATCHES, CRASHED, DECODE, DENSE, IMAGES, NO_STOCK, REPLAY, SEQ2SEQ, Outcome


def run_all(check, model_types, dtype, workers, timeout):
    """Yields each type's `Outcome` as it comes."""
    waiting, finished = queue.SimpleQueue(), queue.SimpleQueue()
    for item in [*model_types, *[None] * workers]:
        waiting.put(item)
    # Nothing is to be downloaded, and one thread a worker keeps them from fighting over the cores.
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", LIGER_LOG="quiet")
    for _ in range(workers):
        threading.Thread(target=_feed_worker, args=(waiting, finished, check, dtype, timeout), daemon=True).start()
    for _ in model_types:
        yield finished.get()


def _feed_worker(waiting, finished, check, dtype, timeout):
    worker = None
    for model_type in iter(waiting.get, None):
        worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            outcome, healthy = worker.submit(_in_worker, check, model_type, dtype, timeout).result()
        except Exception as error:
            outcome, healthy = Outcome(model_type, CRASHED, f"its process died or hung: {error!r}"), False
        if not healthy:
            worker = worker.shutdown()
        finished.put(outcome)
    if worker:
        worker.shutdown()


def _in_worker(check, model_type, dtype, timeout):
    import transformers

    from tests.support.interpreter import quicker_interpreter
    from tests.sweep.batches import sweep_batches
    from tests.sweep.decoded import sweep_decoded
    from tests.sweep.images import sweep_images
    from tests.sweep.one_model import sweep_model
    from tests.sweep.replayed import sweep_replayed
    from tests.sweep.seq2seq import sweep_seq2seq

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    faulthandler.enable()
    faulthandler.dump_traceback_later(timeout, exit=True)
    with quicker_interpreter():
        sweeps = {
            DENSE: sweep_model,
            BATCHES: sweep_batches,
            REPLAY: sweep_replayed,
            DECODE: sweep_decoded,
            IMAGES: sweep_images,
            SEQ2SEQ: sweep_seq2seq,
        }
        outcome = sweeps[check](model_type, dtype)
    faulthandler.cancel_dump_traceback_later()
    return outcome, outcome.status not in (CRASHED, NO_STOCK) or _gpu_is_usable()


def _gpu_is_usable():
    """After a device-side fault, every later GPU call in the process fails."""
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
