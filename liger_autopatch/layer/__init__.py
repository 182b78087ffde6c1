"""Whole layers: what their Python reads and does, and ways to run them faster."""
