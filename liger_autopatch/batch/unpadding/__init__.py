"""Skips a batch's padding, with no change in any value or gradient that the script can see. Start at `pattern.py`.

`skipping.py` never computes the padding, where `dry_run.py` has shown that no result depends on it. Otherwise
`backward.py` computes it in forward alone. Both run layers on a flat row, which `flat.py` proves to be equivalent. The
"needed" tokens are the real ones and any padding that the loss reads. The others are "skipped".
"""
