"""The process that owns the ports, runs the workers and follows a bridge."""
