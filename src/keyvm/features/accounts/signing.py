"""The one format of signed tokens: JSON claims in base64, a dot, and an HMAC-SHA256 in hexadecimal."""

import contextlib
import hashlib
import hmac
import json
import time
from typing import Any

from itsdangerous import BadData, Signer, base64_decode, want_bytes


class TokenSigner(Signer):
    """Signs and verifies tokens. A token that was signed for one purpose is invalid for every other.

    itsdangerous writes signatures in base64. These are in hexadecimal, because links that users hold and the
    other nodes of a cluster outlive an upgrade.
    """

    def __init__(self, secret: str, purpose: str = "") -> None:
        super().__init__(secret, key_derivation="none", digest_method=hashlib.sha256)
        self._prefix = f"{purpose} ".encode() if purpose else b""

    def get_signature(self, value: str | bytes) -> bytes:
        return self.algorithm.get_signature(self.secret_key, self._prefix + want_bytes(value)).hex().encode()

    def verify_signature(self, value: str | bytes, sig: str | bytes) -> bool:
        return hmac.compare_digest(want_bytes(sig), self.get_signature(value))

    def read_claims(self, token: str) -> dict[str, Any] | None:
        """Return the token's claims, or None if it is forged, malformed or past its `expires`."""
        with contextlib.suppress(BadData, ValueError):
            claims: dict[str, Any] = json.loads(base64_decode(self.unsign(token)))
            if claims["expires"] > time.time():
                return claims
        return None
