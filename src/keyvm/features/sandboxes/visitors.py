"""Who may reach a sandbox's ports without a token. It does no I/O."""

import ipaddress

from keyvm.common.settings import DaemonSettings


def may_be_public(settings: DaemonSettings) -> bool:
    """Under a domain a proxy may stand in front, so even a visitor from loopback may be anyone."""
    return settings.e2b_public_ports or not settings.ports_domain


def needs_no_token(settings: DaemonSettings, is_public: bool, address: str) -> bool:
    if not (is_public and may_be_public(settings)):
        return False
    return settings.e2b_public_ports or (bool(address) and ipaddress.ip_address(address).is_loopback)
