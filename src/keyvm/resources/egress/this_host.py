"""This host's own addresses, and the ports that the daemon listens on."""

import contextlib
import ipaddress
import os
import socket
import struct
import sys

import psutil

from keyvm.resources.egress.policy import Address

_RTM_NEWROUTE = 24
_RTM_GETROUTE = 26
_REQUEST = _RTA_DST = 1
_RTN_LOCAL = 2
_HEADER = struct.Struct("IHHII")
_ROUTE_TYPE_OFFSET = _HEADER.size + 7


if sys.platform == "linux":

    def is_own_address(address: Address) -> bool:
        """Look the address up in the routing table, which can change. This never waits."""
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        route = struct.pack("BB10xHH", family, address.max_prefixlen, 4 + len(address.packed), _RTA_DST)
        route += address.packed
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
            netlink.send(_HEADER.pack(_HEADER.size + len(route), _RTM_GETROUTE, _REQUEST, 1, 0) + route)
            answer = netlink.recv(4096)
        return _HEADER.unpack_from(answer)[1] == _RTM_NEWROUTE and answer[_ROUTE_TYPE_OFFSET] == _RTN_LOCAL

    def listening_ports() -> set[int]:
        """Return the TCP ports that this process listens on."""
        ports = set()
        for descriptor in os.listdir("/proc/self/fd"):
            # Most are not sockets. None is copied, since closing a copy would release SQLite's locks.
            with contextlib.suppress(OSError):
                borrowed = socket.socket(fileno=int(descriptor))
                try:
                    is_tcp = borrowed.proto == socket.IPPROTO_TCP
                    if is_tcp and borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        ports.add(borrowed.getsockname()[1])
                finally:
                    borrowed.detach()
        return ports

else:

    def is_own_address(address: Address) -> bool:
        found = (one for ones in psutil.net_if_addrs().values() for one in ones)
        own = (
            one.address.partition("%")[0] for one in found if one.family in (socket.AF_INET, socket.AF_INET6)
        )
        return address in map(ipaddress.ip_address, own)

    def listening_ports() -> set[int]:
        connections = psutil.Process().net_connections("tcp")
        return {one.laddr.port for one in connections if one.status == psutil.CONN_LISTEN}
