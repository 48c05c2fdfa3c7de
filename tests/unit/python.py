import subprocess
import sys

from tests.support.process import environment


def run_python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
