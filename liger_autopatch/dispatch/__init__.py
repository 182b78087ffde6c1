"""Between a patched function and its kernel: deciding, counting, verifying and falling back."""
