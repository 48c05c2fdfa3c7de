"""What the benchmarks are built from: applications, servers, clients and reports."""
