"""The link's end inside a replica.

The bridge ships this package and `wire` as source, so imports are relative and reach nothing else
of the gateway. Sockets, admission and accounting live on Serve's system loop. Calls run on the
user's loop, which is normally another thread.
"""
