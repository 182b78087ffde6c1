"""Activations, alone or gated."""
