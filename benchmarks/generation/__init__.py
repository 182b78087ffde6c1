"""What benchmarks.decoding runs: the workloads, one call of `generate`, and its floor."""
