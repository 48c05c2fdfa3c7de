"""The ways to a replica: the link, and Serve's own proxy."""
