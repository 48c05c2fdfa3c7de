"""The model APIs, as filters.

`routes` says which requests belong to them. `request` reads such a request and tries the models
that `catalog` offers for it, one attempt after another. `call` sends an admitted attempt to its
model, `stream` writes the answer, and `usage` counts it. `apis` translates, with no I/O, and `url`
reaches models outside the cluster.
"""
