"""Replays planned layers as CUDA graphs. Only `cuda.py` knows about CUDA."""
