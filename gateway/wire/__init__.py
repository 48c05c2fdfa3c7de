"""What travels between workers, bridges and agents.

This package is shipped into replicas beside the agent. It uses relative imports and needs only
msgpack.
"""
