"""Makes DeepSpeed's ZeRO take gradients in one order on all ranks.

ZeRO fills its buckets as gradients arrive, and sums the ranks' buckets without checking what is in them. Fusions,
skipped padding and replay each change the order of arrival, and every rank chooses among them by itself.
"""
