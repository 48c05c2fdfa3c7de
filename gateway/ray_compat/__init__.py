"""Every private name of Ray and every difference between its versions, behind plain operations.

`driver/` runs in the bridge. Everything else is also shipped into replicas with the agent.
"""
