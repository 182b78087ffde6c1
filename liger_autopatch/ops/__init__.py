"""One folder for each feature, with its kernels, its operation, its reference and its pattern."""

from . import pickled_names

pickled_names.register()
