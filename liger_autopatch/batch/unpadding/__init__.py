"""Skipping a batch's padding, with no change in any value or gradient that the script can see.

`skipping` never computes the padding, where a `trial` has shown that no result depends on it. Otherwise `backward`
computes it in forward alone. Both run layers on one row of tokens, which `flat` proves to be the same computation.
"""
