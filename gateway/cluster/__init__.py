"""The only code that imports Ray: the bridge, and the agent that it installs in replicas."""
