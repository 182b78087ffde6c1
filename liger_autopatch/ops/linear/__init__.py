"""Linear layers that share an input, with or without LoRA adapters."""
