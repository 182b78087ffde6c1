"""Attention under a mask."""

from ..dispatch.plans import Pattern


class AttentionPattern(Pattern):
    kernels = ("attention",)
