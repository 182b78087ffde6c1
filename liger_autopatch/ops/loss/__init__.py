"""Losses that never hold all of the logits."""
