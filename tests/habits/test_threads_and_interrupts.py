"""A second thread that reads the logits, and an interrupt at any point of a step."""

import itertools
import sys
import threading
from unittest import mock

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch.scope import running
from liger_autopatch.ops.loss.logits import source
from tests.habits.harness import LOSS, model_of
from tests.support.blocks import ran
from tests.support.models import tiny_batch
from tests.support.steps import assert_step_matches_stock

USES = {
    "a view": lambda z: z[:, -1] + 0,
    "a second read": lambda z: z.sin(),
    "a reduction": lambda z: z.logsumexp(-1),
}


@pytest.mark.parametrize("name", USES)
@torch.no_grad()
def test_logits_are_used_while_another_thread_computes_them(patched, name):
    model, begun, used = model_of(), threading.Event(), threading.Event()
    with la.disabled():
        stock = model(**tiny_batch(model)).logits
    logits, compute, read = model(**tiny_batch(model)).logits, source.head_logits, []

    def slowly(*args):
        begun.set()
        used.wait(0.2)  # the use must wait for this thread, so this always runs out
        return compute(*args)

    with mock.patch.object(source, "head_logits", slowly):
        logger = threading.Thread(target=lambda: read.append(logits.std()))
        logger.start()
        begun.wait()
        found = USES[name](logits)
        used.set()
        logger.join()
    torch.testing.assert_close([found, *read], [USES[name](stock), stock.std()])
    assert ran()[LOSS] == 1


@pytest.mark.parametrize("use_cache", [False, True])
def test_an_interrupt_anywhere_in_the_package_leaves_nothing_behind(patched, monkeypatch, use_cache):
    """Python delivers a signal as a function starts."""
    model = model_of("qwen3", tie_word_embeddings=True, use_cache=use_cache)
    batch, outside = tiny_batch(model), running.scope
    model(**batch)

    def is_interrupted_at(target):
        calls = itertools.count()

        def interrupt(frame, _event, _argument):
            is_ours = frame.f_globals.get("__name__", "").startswith("liger_autopatch")
            if is_ours and frame.f_code.co_name.isidentifier() and next(calls) == target:
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            model(**batch)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    with monkeypatch.context() as patch:
        patch.setattr(runtime.Kernel, "_interpret", lambda *_: None)  # the values do not matter here
        for target in itertools.count(step=7):
            if not is_interrupted_at(target):
                break
            assert running.scope is outside and not outside.overrides and torch.is_grad_enabled()
    assert target > 100
    assert_step_matches_stock(model)
