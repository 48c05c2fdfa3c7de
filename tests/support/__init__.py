"""Real clusters and gateways, for the tests and the benchmarks."""
