"""Finds out what model code computes, by running it on stand-ins for its tensors and recording its operations.

Start at `probe.py`, which records one module or function for a pattern; `layer/record.py` records a whole layer. Both
run the code in a `Sandbox`, which adds a guard for all that the code reads and stops it at the first side effect. A
`Recorder` turns its torch operations into the nodes of `graph.py`.
"""
