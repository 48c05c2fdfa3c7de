"""Ways to choose a replica.

Every balancer returns a replica with room whenever there is one. So a deployment's queue is
non-empty only while all its replicas are full, and one queue can serve all kinds of request.
The exception is `ServeRing`, whose sessions wait for their own replicas while others pass them.
"""
