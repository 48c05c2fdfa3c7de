"""Joins or starts a Ray cluster, and deploys what `gateway run` was given."""
