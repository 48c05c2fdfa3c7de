"""Everything that moves bytes: to and from clients, replicas, bridges and Serve's proxy."""
