"""A model's body, run on a padded batch's real tokens."""

from ..dispatch.plans import Pattern


class UnpadPattern(Pattern):
    kernels = ("unpad",)
    replaces = False
