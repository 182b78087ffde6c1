"""Checks each kernel variant before its first use, on a GPU or a Triton that has not been validated."""
