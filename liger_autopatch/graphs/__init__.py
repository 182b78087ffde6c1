"""Replays planned layers as CUDA graphs. Start at `pattern.py`. Only `cuda.py` calls CUDA itself."""
