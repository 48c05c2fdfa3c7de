"""What the installed Ray's source mentions."""

import re
from functools import cache
from pathlib import Path

import ray


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@cache
def words_in_ray():
    """Every identifier in Serve and in ray.serve.llm."""
    root = Path(ray.__file__).parent
    files = [*root.glob("serve/*.py"), *root.glob("serve/_private/*.py")]
    files += root.glob("serve/experimental/*.py")
    files += root.glob("llm/_internal/serve/**/*.py")
    return set(re.findall(r"\w+", "\n".join(path.read_text() for path in files)))
