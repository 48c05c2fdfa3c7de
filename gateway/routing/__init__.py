"""Which replica gets a request, and when. Pure logic, with no I/O.

This package is shipped into replicas beside the agent, so its imports are relative.
"""
