"""Another revision of the gateway, taken from this repository's history."""

import subprocess
import sys
import zipfile
from io import BytesIO
from pathlib import Path

from tests.support.process import ROOT, environment


class NoSuchRevision(Exception):
    pass


def unpack(revision, folder):
    """Returns the arguments that make a `Gateway` or a `Bridge` run that revision's code."""
    command = ["git", "archive", "--format=zip", "--end-of-options", revision, "gateway"]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True)
    except FileNotFoundError:
        raise NoSuchRevision(f"Cannot read {revision}: git is not installed.") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise NoSuchRevision(f"Cannot read {revision} from the history of {ROOT}: {reason}")
    zipfile.ZipFile(BytesIO(done.stdout)).extractall(folder)

    # The working tree is installed too, and must not win.
    variables = {"PYTHONPATH": str(folder)}
    ask = [sys.executable, "-c", "import gateway; print(gateway.__file__)"]
    imported = subprocess.check_output(ask, cwd=folder, env=environment(**variables), text=True)
    assert Path(imported.strip()).samefile(folder / "gateway/__init__.py"), imported
    return {"cwd": folder, "env": variables}
