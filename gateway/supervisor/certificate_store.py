"""Keeps the last certificate that loaded, whatever has become of its files since."""

import logging

from gateway.base.certificates import Certificate
from gateway.config import files
from gateway.config.schema import Config
from gateway.control.records import ClusterOptions
from gateway.filters.plaintext import PLAINTEXT_REFUSED

logger = logging.getLogger(__name__)


class CertificateStore:
    def __init__(self) -> None:
        self.current: Certificate | None = None
        self.problem: str | None = None  # why the files on disk are not the ones in use

    def reload(self, config: Config, options: ClusterOptions | None) -> None:
        """The configuration's own files come first, and then those of Serve's HTTPS."""
        try:
            if tls := config.tls:
                self.current = _read(tls.cert, tls.key, tls.client_ca)
            elif tls is None and options and options.tls_files:
                self.current = _read(*options.tls_files)
            else:
                self.current = None
        except (OSError, ValueError) as error:
            problem = (
                f"Keeping the old certificate and client_ca: tls needs a PEM certificate and its "
                f"key ({error})."
                if self.current
                else f"{PLAINTEXT_REFUSED.message} ({error})"
            )
            if problem != self.problem:
                logger.error("%s", problem)
            self.problem = problem
        else:
            self.problem = None


def _read(cert: str, key: str, client_ca: str | None = None) -> Certificate:
    # Half of a chain, or of a bundle of authorities, would load without an error.
    authorities = files.read_whole(client_ca) if client_ca else None
    certificate = Certificate(files.read_whole(cert), files.read_whole(key), authorities)
    certificate.server_context()
    return certificate
