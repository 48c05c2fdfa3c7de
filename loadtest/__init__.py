"""Benchmarks on real clusters: `python -m loadtest.NAME`. See docs/performance.md."""
