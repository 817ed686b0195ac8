"""Encryption at rest, with a key that is kept outside the database."""

import asyncio
import base64
import contextlib
import hmac
import os
import threading
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host.files import write_atomically

_FORMAT = "v1:"
_NONCE_BYTES = 12


class Vault:
    def __init__(self, key_file: Path) -> None:
        self._key_file = key_file
        self._key = b""
        self._reading = threading.Lock()

    def _read_key(self, *, create: bool) -> bytes:
        with self._reading:
            if create and not self._key_file.exists():
                write_atomically(self._key_file, f"{_FORMAT}{os.urandom(32).hex()}\n")
            self._key = bytes.fromhex(self._key_file.read_text(encoding="utf-8-sig").removeprefix(_FORMAT))
            return self._key

    async def load(self) -> None:
        """Read the key, if there is one. `open` reports a missing or damaged key when it is needed."""
        with contextlib.suppress(OSError, ValueError):
            await asyncio.to_thread(self._read_key, create=False)

    async def _key_or_new(self) -> bytes:
        return self._key or await asyncio.to_thread(self._read_key, create=True)

    async def digest(self, text: str) -> str:
        """Return a keyed hash of the text. Unlike a plain hash, it is of no use for guessing a value."""
        return hmac.digest(await self._key_or_new(), b"digest " + text.encode(), "sha256").hex()

    async def seal(self, value: str, owner: str) -> str:
        """Encrypt the value. It decrypts only with the same owner, so rows cannot be swapped."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(_NONCE_BYTES)
        sealed = AESGCM(await self._key_or_new()).encrypt(nonce, value.encode(), owner.encode())
        return _FORMAT + base64.b64encode(nonce + sealed).decode()

    def open(self, sealed: str, owner: str) -> str:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        raw = base64.b64decode(sealed.removeprefix(_FORMAT))
        try:
            cipher = AESGCM(self._key)
            return cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], owner.encode()).decode()
        except (ValueError, InvalidTag):
            raise KeyvmError(
                "conflict",
                f"{self._key_file.name} is missing, or is not the key that a secret was stored with.",
                reason="secret_unreadable",
                hint="Put the file back and run `keyvm stop`, or set the secret again.",
            ) from None
