"""Holds the package to its release: its interface, its files, and with `python -m tests.release` its every bit."""

RELEASE = "f961d5b"
