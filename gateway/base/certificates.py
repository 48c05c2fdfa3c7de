"""TLS contexts and throw-away certificates."""

import datetime
import ssl
import tempfile
from pathlib import Path
from typing import NamedTuple


class Certificate(NamedTuple):
    """The contents of a server's TLS files, in PEM."""

    cert: bytes
    key: bytes
    client_ca: bytes | None = None

    def server_context(self) -> ssl.SSLContext:
        # OpenSSL loads a key only from a file. The folder is private to this user.
        with tempfile.TemporaryDirectory() as folder:
            cert, key, authority = (Path(folder, name) for name in self._fields)
            cert.write_bytes(self.cert)
            key.write_bytes(self.key)
            authority.write_bytes(self.client_ca or b"")
            client_ca = None if self.client_ca is None else str(authority)
            return server_context(str(cert), str(key), client_ca)


def server_context(cert: str, key: str, client_ca: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["h2", "http/1.1"])
    # Without a password, OpenSSL would ask for one on the terminal.
    context.load_cert_chain(cert, key, password="")
    if client_ca:
        context.load_verify_locations(client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def new_identity() -> tuple[str, str]:
    """A self-signed certificate and its key, in PEM. The link's handshake vouches for it."""
    # Imported here because only a bridge needs it, and workers should stay small.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=serve-gateway")
    now = datetime.datetime.now(datetime.timezone.utc)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now,
        not_valid_after=now + datetime.timedelta(days=3650),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem).decode(), private.decode()
