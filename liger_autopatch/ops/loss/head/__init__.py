"""Recognises a model's output head, and makes it return deferred logits."""
