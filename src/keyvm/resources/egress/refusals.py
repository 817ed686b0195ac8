"""Why a connection was not made, in words for the agent that asked for it."""

import shlex

from keyvm.models.egress import DenialReason
from keyvm.resources.egress.policy import Address, Host


class UnreachableError(Exception):
    """The policy allows the connection, but it could not be made. The message holds no secret."""


class DeniedError(Exception):
    def __init__(self, host: Host, reason: DenialReason, address: Address | None = None) -> None:
        self.host = host
        self.reason = reason
        self.address = address

    def explain(self, key: str, mode: str) -> str:
        denied = f"Network access to {self.host} was denied"
        if self.reason == "daemon_port":
            return f"{denied}: that port is the keyvm daemon's own, which no workspace may reach."
        if self.reason == "internal_address":
            return (
                f"{denied}: {self.address} is private or belongs to the host. The operator can permit it by "
                f"adding it to KEYVM_EGRESS_PERMIT and restarting the daemon (`keyvm stop`)."
            )
        command = shlex.join(["keyvm", "egress", "allow", key, str(self.host)])
        return (
            f"{denied} by this workspace's egress policy ({mode}). The user can allow it by running "
            f"`{command}` on the host, or with `--allow {self.host}` on the shell server. "
            "On `keyvm mcp`, egress_request asks them."
        )
