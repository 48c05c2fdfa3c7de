"""Handle calls on the link: both ends, since a replica may be a caller and a callee at once.

The caller's half runs on the loop of Serve's router, so a call makes progress exactly when one
of Serve's would, whatever the user's code is doing. docs/handles.md has the rules.
"""
