"""What a workspace may connect to."""

import contextlib
import ipaddress
import re
from datetime import datetime
from typing import Annotated, Literal, Self

import idna
from pydantic import AfterValidator, Field, StringConstraints, model_validator

from keyvm.models.base import Reply, Request

Mode = Literal["none", "registries", "allowlist", "internet"]
DenialReason = Literal["not_allowed", "internal_address", "daemon_port"]

_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"
# Resolvers read a name that ends in a number as an address.
_DOMAIN = re.compile(rf"(?:{_LABEL}\.)*(?!(?:[0-9]+|0x[0-9a-f]*)$){_LABEL}")
_MAX_DOMAIN_LENGTH = 253
MAX_ALLOWED = 1000


def normal_domain(text: str) -> str:
    """Return a domain in lower case and ASCII, without a final dot, or raise ValueError."""
    name = (text if text.isascii() else idna.encode(text, uts46=True).decode()).lower().removesuffix(".")
    if len(name) > _MAX_DOMAIN_LENGTH or not _DOMAIN.fullmatch(name):
        raise ValueError("not a domain")
    return name


def _normal_entry(text: str) -> str:
    if "%" not in text:
        with contextlib.suppress(ValueError):
            return str(ipaddress.ip_address(text))
        with contextlib.suppress(ValueError):
            return str(ipaddress.ip_network(text))
    with contextlib.suppress(ValueError):
        return f"*.{normal_domain(text[2:])}" if text.startswith("*.") else normal_domain(text)
    raise ValueError(
        "write a domain, *.domain, an address or a range such as 192.0.2.0/24, with no scheme, port or path"
    )


Entry = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=300), AfterValidator(_normal_entry)
]


def _require_one_host(entry: str) -> str:
    if set(entry) & set("*/"):
        raise ValueError("name one domain or address, with no wildcard or range")
    return entry


OneHost = Annotated[Entry, AfterValidator(_require_one_host)]


class EgressPolicy(Request):
    mode: Mode = "internet"
    allow: list[Entry] = Field(
        default_factory=list, max_length=MAX_ALLOWED, description="Domains and address ranges"
    )

    @model_validator(mode="after")
    def _allow_has_an_effect(self) -> Self:
        if self.allow and self.mode in ("none", "internet"):
            raise ValueError(f"allow goes with the modes allowlist and registries, not with {self.mode}")
        self.allow[:] = dict.fromkeys(self.allow)
        return self


class Denial(Reply):
    host: str
    port: int | None = Field(description="Null if the lookup of the name was refused")
    reason: DenialReason
    message: str
    count: int
    last_at: datetime


class EgressView(Reply):
    mode: Mode
    allow: list[str]
    registries: list[str] = Field(description="The hosts that the mode registries adds; empty in other modes")
    ceiling: EgressPolicy | None = Field(None, description="The project's limit on mode and allow")
    denials: list[Denial] = Field(description="Denials since the daemon started, latest first")
