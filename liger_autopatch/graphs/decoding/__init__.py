"""`decode`: runs a model's one-token calls as CUDA graphs. `generate` itself stays stock."""
