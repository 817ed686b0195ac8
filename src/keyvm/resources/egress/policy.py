"""Which hosts a workspace may ask for, and which addresses the daemon may dial for it. No I/O."""

import ipaddress
from collections.abc import Collection, Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from keyvm.models.egress import EgressPolicy, normal_domain

Address = IPv4Address | IPv6Address
Range = IPv4Network | IPv6Network
Host = str | Address

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_METADATA = set(map(ipaddress.ip_address, ("168.63.129.16", "100.100.100.200", "fd00:ec2::254")))
# Some versions of Python call these global: protocol assignments, 6to4 and its relays, Azure's platform.
_NOT_PUBLIC = [
    ipaddress.ip_network(text)
    for text in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20")
]


def parse_host(text: str) -> Host:
    """Return a host that is safe to show and to put in a request, or raise ValueError."""
    try:
        return normal_domain(text)
    except ValueError:
        # An IPv6 zone may hold any text.
        if "%" in text:
            raise
        return ipaddress.ip_address(text)


class Allowed:
    """A parsed egress policy. It is checked before DNS, so a denied name is never looked up."""

    def __init__(self, policy: EgressPolicy) -> None:
        self.mode = policy.mode
        self._domains: set[str] = set()
        self._ranges: list[Range] = []
        for entry in policy.allow:
            try:
                self._ranges.append(ipaddress.ip_network(entry))
            except ValueError:
                self._domains.add(entry)

    def admits(self, host: Host, registries: Collection[Host] = ()) -> bool:
        if self.mode == "internet" or (self.mode == "registries" and host in registries):
            return True
        if not isinstance(host, str):
            return any(host in allowed for allowed in self._ranges)
        wildcards = (f"*{host[at:]}" for at, character in enumerate(host) if character == ".")
        return host in self._domains or not self._domains.isdisjoint(wildcards)


def may_dial(address: Address, permitted: Iterable[Range], *, is_own: bool = False) -> bool:
    """Tell whether the address is another machine's public one, or one that the operator permits."""
    permitted = list(permitted)
    if (inner := embedded_address(address)) and not may_dial(inner, permitted, is_own=is_own):
        return False
    return any(address in one for one in permitted) or (not is_own and _is_public(address))


def may_dial_mirror(address: Address) -> bool:
    """Tell whether a mirror may have the address. It may be private, but no metadata service's."""
    inner = embedded_address(address) or address
    return not (inner.is_link_local or inner.is_multicast or inner.is_unspecified or inner in _METADATA)


def embedded_address(address: Address) -> IPv4Address | None:
    if isinstance(address, IPv4Address):
        return None
    return IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour


def _is_public(address: Address) -> bool:
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in one for one in _NOT_PUBLIC)
