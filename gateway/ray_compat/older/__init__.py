"""Stand-ins for what older releases of Ray lack. docs/ray-versions.md says which needs which."""
