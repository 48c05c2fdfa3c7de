"""A certificate authority for one test."""

import datetime
import ipaddress
import os
import ssl
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


class Authority:
    """`ca` is its own certificate's file. What it issues is valid for 127.0.0.1."""

    def __init__(self, folder, name="authority"):
        self._folder = Path(folder)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = name
        self.ca = self._folder / f"{name}.pem"
        self.ca.write_bytes(self._sign(name, self._key, x509.BasicConstraints(True, None)))

    def issue(self, name):
        """Writes, or replaces, NAME.crt and NAME.key, and returns their paths."""
        key = ec.generate_private_key(ec.SECP256R1())
        loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        private = key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        paths = [self._folder / f"{name}.{ending}" for ending in ("crt", "key")]
        for path, content in zip(paths, (self._sign(name, key, loopback), private), strict=True):
            path.with_suffix(".new").write_bytes(content)
            os.replace(path.with_suffix(".new"), path)
        return [str(path) for path in paths]

    def client_context(self, identity=None):
        """Trusts this authority alone. `identity` is a result of `issue`."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.ca)
        if identity:
            context.load_cert_chain(*identity)
        return context

    def channel_credentials(self, identity=None):
        cert, key = (Path(path).read_bytes() for path in identity) if identity else (None, None)
        return grpc.ssl_channel_credentials(self.ca.read_bytes(), key, cert)

    def _sign(self, name, key, extension):
        now = datetime.datetime.now(datetime.timezone.utc)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN={self._name}"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(hours=1),
            not_valid_after=now + datetime.timedelta(days=1),
        )
        signed = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(_PEM)
