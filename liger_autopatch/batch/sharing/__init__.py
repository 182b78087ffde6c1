"""Computes a prefix that several rows share once, in the flat row. Start at `pattern.py`.

Token ids only nominate the prefixes. `proof.py` shows at each layer that the rows really are alike there. A repeated
token is a "copy", and the one that is computed in its place is its "source".
"""
