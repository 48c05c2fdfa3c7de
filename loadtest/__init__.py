"""Benchmarks on real clusters: `python -m loadtest --help`. See docs/benchmarks.md."""
