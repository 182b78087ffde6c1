"""Benchmarks of whole training steps and of single kernels. `python -m benchmarks --help` lists the commands."""
