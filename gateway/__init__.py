"""A standalone ingress for Ray Serve. docs/interface.md lists what is public."""

__version__ = "0.2.0"
