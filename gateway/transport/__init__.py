"""Everything that moves bytes: to and from clients, replicas and Serve's proxy."""
