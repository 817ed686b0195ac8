"""E2B's network rules as keyvm's policy, and back."""

from typing import Annotated, Any

from pydantic import Field

from keyvm.models.egress import MAX_ALLOWED, EgressPolicy
from keyvm.server.e2b.errors import unsupported
from keyvm.server.e2b.wire import Wire

_EVERYTHING = "0.0.0.0/0"
_Hosts = Annotated[list[str], Field(max_length=MAX_ALLOWED)]


class Rules(Wire):
    allow_out: _Hosts = Field([])
    deny_out: _Hosts = Field([])

    def policy(self, allows_internet: bool | None) -> dict[str, Any] | None:
        """Return the policy, or None if the rules deny nothing. To E2B, an allowance beats a denial."""
        if set(self.deny_out) - {_EVERYTHING, "::/0"} and _EVERYTHING not in self.deny_out:
            raise unsupported(
                "denyOut of single addresses", f"Deny {_EVERYTHING}, and name hosts in allowOut."
            )
        is_closed = allows_internet is False or _EVERYTHING in self.deny_out
        if self.deny_out and not is_closed:
            raise unsupported("denyOut of IPv6 alone")
        if not is_closed or {_EVERYTHING, "*"} & set(self.allow_out):
            return None
        return {"mode": "allowlist" if self.allow_out else "none", "allow": self.allow_out}


class Network(Rules):
    allow_public_traffic: bool | None = None


class NetworkUpdate(Rules):
    allow_internet_access: bool | None = None


def describe(policy: EgressPolicy | None) -> dict[str, Any]:
    if not policy or policy.mode == "internet":
        return {}
    return {"allowOut": policy.allow, "denyOut": [_EVERYTHING]}
