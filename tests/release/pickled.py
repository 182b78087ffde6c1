"""Pickles the public kernel functions and variants of whichever release is on the path.

PYTHONPATH=RELEASE python tests/release/pickled.py FILE
"""

import pickle
import sys
from pathlib import Path

# Every field differs from its default, so that a field that is renamed or dropped shows.
VARIANTS = {"NormVariant": (False, 1.0, True, 2, "silu", True), "RopeVariant": (True, True, True, True, -1)}


def public_objects():
    """Functions come first, so that the first module which the pickle names is a function's."""
    from liger_autopatch import kernels

    functions = {name: getattr(kernels, name) for name in kernels.__all__ if name not in VARIANTS}
    return functions | {name: getattr(kernels, name)(*fields) for name, fields in VARIANTS.items()}


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(public_objects(), protocol=2))  # torch.save uses this protocol.
