"""Compares every causal-LM type in the installed transformers with stock: `python -m tests.sweep`."""
