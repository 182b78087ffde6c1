"""A checkpoint that holds a release's public kernel functions and variants still loads, as today's objects."""

import sys

import pytest

from tests.release import FIXTURES
from tests.support.processes import output_of

LOAD = """
import pickle, sys

assert not [name for name in sys.modules if name.startswith("liger_autopatch")]
with open(sys.argv[1], "rb") as file:
    loaded = pickle.load(file)

from tests.release.pickled import VARIANTS, public_objects

today = public_objects()
for name, value in loaded.items():
    assert value == today[name], name  # Functions compare by identity, and variants by class and fields.
    assert name not in VARIANTS or vars(value) == vars(today[name]), name
print(len(loaded))
"""


@pytest.mark.parametrize(("release", "count"), [("f961d5b", 12), ("dfa9692", 18)])
def test_a_released_pickle_loads_in_a_fresh_process(release, count):
    assert output_of(sys.executable, "-c", LOAD, FIXTURES / f"kernels-{release}.pickle") == str(count)
