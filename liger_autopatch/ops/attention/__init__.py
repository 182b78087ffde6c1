"""Attention that reads a mask's structure instead of a dense mask."""
