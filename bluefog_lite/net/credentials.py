"""Makes a TLS certificate from a job's secret, and the contexts that trust only that certificate.

All holders of the secret derive the same key and the same self-signed certificate. Both ends of a
connection present it, so each learns that the other knows the secret. TLS 1.3 agrees on fresh keys
for every connection, so a recording cannot be decrypted even with the secret.

A hub without a secret uses the *open* certificate, whose key everybody knows.
"""

import contextlib
import datetime
import functools
import hashlib
import os
import ssl
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # The gateway and the hub get finished credentials, and never load this library.
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# Anyone who connects sees the certificate, and can then test guesses of the secret offline.
_SCRYPT = {"salt": b"bluefog-lite", "n": 2**14, "r": 8, "p": 1, "dklen": 96}
_NONCE_BYTES = 12


class Credentials(NamedTuple):
    """The certificates and the key are in PEM. The keys for a store's values are in hex."""

    certificate: str
    private_key: str
    open_certificate: str
    signing_key: str = ""
    sealing_key: str = ""

    def __repr__(self) -> str:
        return "Credentials(...)"

    @property
    def has_secret(self) -> bool:
        return self.certificate != self.open_certificate

    @property
    def fingerprint(self) -> str:
        """A name for the secret, which reveals no more than the certificate does."""
        return hashlib.sha256(self.certificate.encode()).hexdigest()[:16]

    def sealed(self, topic: str, key: str, value: bytes) -> bytes:
        """Encrypt a store's value together with its place, if there is a secret."""
        if not self.has_secret:
            return value
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher().encrypt(nonce, value, f"{topic}\n{key}".encode())

    def opened(self, topic: str, key: str, value: bytes) -> bytes | None:
        """Undo `sealed`. Return None unless a holder of the secret has written the value there."""
        from cryptography.exceptions import InvalidTag

        if not self.has_secret:
            return value
        with contextlib.suppress(InvalidTag, ValueError):
            nonce, rest = value[:_NONCE_BYTES], value[_NONCE_BYTES:]
            return self._cipher().decrypt(nonce, rest, f"{topic}\n{key}".encode())
        return None

    def _cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(bytes.fromhex(self.sealing_key))

    def server_context(self) -> ssl.SSLContext:
        context = self._context(ssl.PROTOCOL_TLS_SERVER, self.certificate)
        context.verify_mode = ssl.CERT_REQUIRED if self.has_secret else ssl.CERT_NONE
        context.num_tickets = 0  # Every connection is authenticated anew.
        return context

    def client_context(self, accepts_open_hub: bool = False) -> ssl.SSLContext:
        trusted = self.certificate + (self.open_certificate if accepts_open_hub else "")
        context = self._context(ssl.PROTOCOL_TLS_CLIENT, trusted)
        context.check_hostname = False  # The certificate stands for the job, and not for a host.
        return context

    def _context(self, protocol: int, trusted: str) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.load_verify_locations(cadata=trusted)
        with _as_path(self.certificate) as certificate, _as_path(self.private_key) as key:
            context.load_cert_chain(certificate, key)
        return context


@functools.cache
def credentials_for(secret: str | None) -> Credentials:
    """Return the credentials of a secret, or the open ones for None."""
    open_certificate, open_key = _self_signed("bluefog open hub", bytes(32))
    if secret is None:
        return Credentials(open_certificate, open_key, open_certificate)
    stretched = hashlib.scrypt(secret.encode(), **_SCRYPT)  # type: ignore[arg-type]
    certificate, key = _self_signed("bluefog job", stretched[:32])
    return Credentials(
        certificate, key, open_certificate, stretched[32:64].hex(), stretched[64:].hex()
    )


def _self_signed(name: str, seed: bytes) -> tuple[str, str]:
    """Return a certificate and its key. Ed25519 signs without chance, so all hosts get the same."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, pem = Ed25519PrivateKey.from_private_bytes(seed), serialization.Encoding.PEM
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    builder = x509.CertificateBuilder(
        issuer_name=subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(1970, 1, 1),  # A host's clock may be far off.
        not_valid_after=datetime.datetime(9999, 12, 31),
    )
    key_format = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    certificate = builder.sign(key, None).public_bytes(pem)
    return certificate.decode(), key.private_bytes(pem, *key_format).decode()


@contextlib.contextmanager
def _as_path(text: str) -> Iterator[str]:
    """`ssl` reads a key only from a path. That of a pipe keeps the key off the disk."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb"):
        with open(write_end, "w") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{read_end}"
