"""The recurrences and causal convolutions of hybrid models."""
