"""Holds the package to its release: its interface, its files, and with `python -m tests.release` its every bit."""

from pathlib import Path

RELEASE = "f961d5b"
FIXTURES = Path(__file__).with_name("fixtures")
