"""The gated delta rule and Mamba-2's scan, computed in chunks of tokens."""
