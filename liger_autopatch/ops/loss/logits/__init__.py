"""Logits that are recorded rather than computed, and the losses that can be taken without computing them."""
