import subprocess
import sys

from tests.support.process import environment
from tests.unit.python import run_python


def test_quoted_text_cannot_pose_as_a_log_entry():
    code = (
        "import logging; from gateway.base import logs; logs.configure('test');"
        "logging.getLogger('gateway').error('%s', 'a\\nERROR forged\\r\\x1b[2J\\u2028b')"
    )
    first, second = run_python(code).stderr.splitlines()
    assert first.endswith("ERROR test: a")
    assert second == r"    ERROR forged\r\x1b[2J\u2028b"


def test_a_process_exits_though_nobody_reads_its_log():
    code = (
        "import logging; from gateway.base import logs; logs.configure('test');"
        "[logging.getLogger('gateway').error('x' * 100) for _ in range(12_000)]"
    )
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0
