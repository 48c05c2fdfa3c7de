"""Benchmarks on real clusters: `python -m loadtest --help`. See docs/performance.md."""
