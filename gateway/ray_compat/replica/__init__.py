"""The agent's side of Ray: what runs inside a replica."""
