"""Holds the package to a release's documented interface, and to the files that it wrote."""

from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
