"""Weights that bitsandbytes has quantised to 4 bits."""
