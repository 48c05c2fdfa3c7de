"""Keeps Ray's and Serve's own notes from hiding our messages and the application's output."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator

from gateway.base import logs
from gateway.base.errors import UserError
from gateway.ray_compat import driver


@contextlib.contextmanager
def deferred_output() -> Iterator[None]:
    """Delay all output, also that of Ray's C++ code. Drop it on a `UserError`, which explains."""
    logs.flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile() as held:
        try:
            for descriptor in originals:
                os.dup2(held.fileno(), descriptor)
            yield
        except UserError:
            held.truncate(0)
            raise
        finally:
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            held.seek(0)
            os.write(2, held.read())


def show_only_warnings() -> None:
    """Call after `ray.init`. Serve's own log level would apply to the application's logger too."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    driver.hide_serve_info_logs()
