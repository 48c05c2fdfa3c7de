"""The link's end inside a replica.

The bridge ships this package as source, so its imports are relative, and reach only `wire`,
`routing` and `ray_compat`. It knows Ray only through a `ReplicaAdapter`.

Sockets, admission and metrics live on Serve's system loop. Calls run on the user's loop, which is
normally another thread. Work crosses between the two only through a `Mailbox`.
"""
