"""What every role shares: the request, errors, addresses, TLS, rate buckets and the log."""
