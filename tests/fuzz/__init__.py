"""Fuzzing of the parsers that we wrote: `python -m tests.fuzz TARGET`."""
