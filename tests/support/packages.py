"""Installs packages from the registry, with uv."""

import os
import shutil
import subprocess
import sys
from pathlib import Path


def uv(*arguments):
    program = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert program, "these tests need uv; `make test-slow` installs it"
    subprocess.run([program, "--quiet", *map(str, arguments)], check=True)


def install_elsewhere(requirement, folder):
    """Without its dependencies, for PYTHONPATH."""
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, requirement)
