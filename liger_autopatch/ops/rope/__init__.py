"""Rotary embeddings, alone or fused with per-head norms."""
