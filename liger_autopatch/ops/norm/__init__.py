"""RMSNorm and LayerNorm, alone or fused with a residual add."""
