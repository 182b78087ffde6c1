"""The garbage collector runs other people's code at any moment. None of it belongs to what is being probed."""

import gc
import weakref

from tests.support.blocks import RMSNorm, applied, hidden, ran

finalized = 0


def leave_garbage(references):
    """Each collection finds a cycle whose finalizer sets a global, and leaves the next."""

    def finalizer(_):
        global finalized
        finalized += 1
        if references:
            leave_garbage(references)

    def cycle():
        return cycle

    references[:] = [weakref.ref(cycle, finalizer)]


def test_a_finalizer_is_no_effect_of_the_probed_code():
    norm, references, thresholds = RMSNorm(), [], gc.get_threshold()
    gc.collect()
    leave_garbage(references)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        applied(norm)(hidden())
    finally:
        gc.set_threshold(*thresholds)
        references.clear()
    assert finalized and ran()["rms_norm"] == 1 and gc.isenabled()
