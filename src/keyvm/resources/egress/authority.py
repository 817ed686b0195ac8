"""The home's own certificate authority. Only its guests trust it."""

import functools
import os
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from keyvm.runtimes.host.files import write_atomically

_BEGIN = b"-----BEGIN CERTIFICATE-----"


def _issue(host: str | None, authority: bytes | None) -> bytes:
    """Return a new key and certificate for the host, or for a new authority if there is no host."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = signer = ec.generate_private_key(ec.SECP256R1())
    name = "keyvm proxy" if host else f"keyvm secrets {os.urandom(4).hex()}"
    subject = issuer = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    if authority:
        loaded = serialization.load_pem_private_key(authority, None)
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        signer = loaded
        issuer = x509.load_pem_x509_certificate(authority).subject
    today = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        today - timedelta(1),
        today + timedelta(36_500),
    )
    usage = x509.KeyUsage(True, False, False, False, False, not host, not host, False, False)
    builder = builder.add_extension(x509.BasicConstraints(not host, None), True).add_extension(usage, True)
    builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    builder = builder.add_extension(
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
    )
    if host:
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), False)
        builder = builder.add_extension(
            x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), False
        )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + builder.sign(signer, hashes.SHA256()).public_bytes(pem)


class Authority:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            write_atomically(path, _issue(None, None).decode())
        self._folder = path.parent
        self._pair = path.read_bytes()
        self.certificate = self._pair[self._pair.index(_BEGIN) :]
        self.context_for = functools.lru_cache(maxsize=256)(self._context_for)

    def _context_for(self, host: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # ssl reads a key only from a file.
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            Path(folder, "pair").write_bytes(_issue(host, self._pair))
            context.load_cert_chain(Path(folder, "pair"))
        return context
