"""Keeps the last certificate that loaded, whatever has become of its files since."""

import logging

from gateway.base.certificates import Certificate
from gateway.config.schema import Config
from gateway.control.records import ClusterOptions
from gateway.filters.plaintext import PLAINTEXT_REFUSED

logger = logging.getLogger(__name__)


class CertificateStore:
    def __init__(self) -> None:
        self.current: Certificate | None = None

    def reload(self, config: Config, options: ClusterOptions | None) -> None:
        """The configuration's own files come first, and then those of Serve's HTTPS."""
        try:
            if tls := config.tls:
                self.current = Certificate.read(tls.cert, tls.key, tls.client_ca)
            elif tls is None and options and options.tls_files:
                self.current = Certificate.read(*options.tls_files)
            else:
                self.current = None
        except (OSError, ValueError) as error:
            if self.current is None:
                logger.error("%s (%s)", PLAINTEXT_REFUSED.message, error)
            else:
                logger.error("Keeping the old certificate, as the new one fails to load: %s", error)
