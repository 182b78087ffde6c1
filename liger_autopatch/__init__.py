"""Fused Triton kernels for Hugging Face models, switched on by one environment variable."""

__version__ = "0.1.0"
