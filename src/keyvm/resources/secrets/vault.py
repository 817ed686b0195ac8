"""Encryption at rest, with a key that is kept outside the database."""

import base64
import hmac
import os
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host.files import write_atomically

_FORMAT = "v1:"
_NONCE_BYTES = 12


class Vault:
    def __init__(self, key_file: Path) -> None:
        self._key_file = key_file
        self._key = b""

    def _read_key(self, *, create: bool) -> bytes:
        if not self._key:
            if create and not self._key_file.exists():
                write_atomically(self._key_file, f"{_FORMAT}{os.urandom(32).hex()}\n")
            self._key = bytes.fromhex(self._key_file.read_text(encoding="utf-8-sig").removeprefix(_FORMAT))
        return self._key

    def digest(self, text: str) -> str:
        """Unlike a plain hash, it is of no use for guessing a value."""
        return hmac.digest(self._read_key(create=True), b"digest " + text.encode(), "sha256").hex()

    def seal(self, value: str, owner: str) -> str:
        """It opens only for the same owner, so rows cannot be swapped."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(_NONCE_BYTES)
        sealed = AESGCM(self._read_key(create=True)).encrypt(nonce, value.encode(), owner.encode())
        return _FORMAT + base64.b64encode(nonce + sealed).decode()

    def open(self, sealed: str, owner: str) -> str:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        raw = base64.b64decode(sealed.removeprefix(_FORMAT))
        try:
            cipher = AESGCM(self._read_key(create=False))
            return cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], owner.encode()).decode()
        except (OSError, ValueError, InvalidTag):
            raise KeyvmError(
                "conflict",
                f"{self._key_file.name} is missing, or is not the key that a secret was stored with.",
                reason="secret_unreadable",
                hint="Put the file back and run `keyvm stop`, or set the secret again.",
            ) from None
