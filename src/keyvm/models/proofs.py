"""How a daemon shows a client that it knows a credential, before the client sends that credential."""

import hmac

from keyvm.models.base import Reply

# A session is named by this much of its hash. The rest of the hash stays secret.
SESSION_NAME_LENGTH = 32


class Proof(Reply):
    proof: str


def sign_challenge(secret_sha256: str, nonce: str, port: int) -> str:
    """Sign a nonce and the port that the client dialled, so that a program on another cannot relay it."""
    return hmac.digest(secret_sha256.encode(), f"keyvm {nonce} {port}".encode(), "sha256").hex()
