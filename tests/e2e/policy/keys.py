"""Keys for tests. Each one's secret follows from its name."""

import hashlib


def secret(name):
    return f"sk-{name}-8d1f0c"


def key(name, **options):
    return {"name": name, "sha256": hashlib.sha256(secret(name).encode()).hexdigest(), **options}


def bearer(name):
    return {"authorization": f"Bearer {secret(name)}"}
