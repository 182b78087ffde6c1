"""Between a patched function and its kernels: deciding, counting, verifying and falling back."""
