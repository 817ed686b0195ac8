"""Signed passes to one exposed port: tokens, links, and the browser sessions that links start."""

import re
from typing import Literal

from itsdangerous import base64_encode
from pydantic import BaseModel

from keyvm.features.accounts.signing import TokenSigner
from keyvm.workspaces.config.shapes import invalid

PREFIX = "sfp_"
Kind = Literal["token", "link", "session"]
_ORIGIN = re.compile(r"https://([a-z0-9-]+(\.[a-z0-9-]+)*|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_MAX_ORIGINS = 10


class Pass(BaseModel):
    kind: Kind
    expires: int
    path: str = "/"
    # These origins may show the port in a frame.
    origins: list[str] = []
    # The pass ends with this `Caller.issuer`.
    issuer: str | None = None

    def sign(self, secret: str) -> str:
        claims = base64_encode(self.model_dump_json(exclude_defaults=True))
        return PREFIX + TokenSigner(secret).sign(claims).decode()


def verify(secret: str, text: str, kind: Kind) -> Pass | None:
    claims = TokenSigner(secret).read_claims(text.removeprefix(PREFIX))
    return Pass.model_validate(claims) if claims and claims["kind"] == kind else None


def checked_origins(given: list[str]) -> list[str]:
    origins = [origin.lower() for origin in given]
    if not 1 <= len(set(origins)) == len(origins) <= _MAX_ORIGINS or not all(map(_ORIGIN.fullmatch, origins)):
        message = f"Give 1 to {_MAX_ORIGINS} different HTTPS origins."
        hint = "Write each as https://HOST or https://HOST:PORT, with no path, slash or wildcard."
        raise invalid("embed.origins", "invalid_embed_origins", message, hint)
    return origins
