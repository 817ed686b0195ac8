"""Making the kernel hand every TCP connection that would leave the machine to one local port.

This speaks netlink and the iptables socket option itself, since an image may have neither tool.
"""

import contextlib
import ctypes
import errno
import os
import socket
import struct

# This address is in a range that is set aside for testing equipment, so no real server has it.
OWN_ADDRESS = "198.18.0.1"

_RTM_NEWADDR = 20
_RTM_NEWROUTE = 24
_REQUEST_ACK_CREATE = 0x405
_IFA_ADDRESS = 1
_IFA_LOCAL = 2
_RTA_OIF = 4
_RTA_PREFSRC = 7
_TABLE_MAIN = 254
_PROTOCOL_STATIC = 4
_SCOPE_LINK = 253
_UNICAST = 1

_IPT_SO_SET_REPLACE = 64
_SO_ORIGINAL_DST = 80
_REPLACE = struct.Struct("32sIII5I5IIP")
_ENTRY = struct.Struct("4x4s4x4s16x16s16x16sHBBIHHIQQ")
_COUNTER_BYTES = 16
_RULES_IN_EMPTY_TABLE = 5
_INVERT_INTERFACE = 2
# PREROUTING, INPUT, OUTPUT and POSTROUTING.
_NAT_HOOKS = 0b11011
_PORT_SPECIFIED = 2


def capture_connections(port: int) -> None:
    """Redirect every outgoing connection to this local port, or raise OSError."""
    with contextlib.suppress(FileExistsError):
        _route_everything_to_loopback()
    _redirect_to(port)


def original_destination(connection: socket.socket) -> tuple[str, int]:
    """Return the address that a redirected connection was meant for, or raise OSError."""
    name = connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
    return socket.inet_ntoa(name[4:8]), int.from_bytes(name[2:4])


def _route_everything_to_loopback() -> None:
    loopback = socket.if_nametoindex("lo")
    own = socket.inet_aton(OWN_ADDRESS)
    # gVisor has no routes to add, and treats the whole prefix as local. Linux does the opposite.
    address = struct.pack("BBBBI", socket.AF_INET, 0, 0, 0, loopback)
    _ask_kernel(_RTM_NEWADDR, address, {_IFA_LOCAL: own, _IFA_ADDRESS: own})
    route = bytes((socket.AF_INET, 0, 0, 0, _TABLE_MAIN, _PROTOCOL_STATIC, _SCOPE_LINK, _UNICAST)) + bytes(4)
    try:
        _ask_kernel(_RTM_NEWROUTE, route, {_RTA_OIF: struct.pack("I", loopback), _RTA_PREFSRC: own})
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise


def _ask_kernel(kind: int, body: bytes, attributes: dict[int, bytes]) -> None:
    body += b"".join(struct.pack("HH4s", 8, name, value) for name, value in attributes.items())
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(struct.pack("IHHII", 16 + len(body), kind, _REQUEST_ACK_CREATE, 1, 0) + body)
        (error,) = struct.unpack_from("i", netlink.recv(4096), 16)
    if error:
        raise OSError(-error, os.strerror(-error))


def _rule(
    target: bytes,
    data: bytes,
    *,
    destination: tuple[bytes, bytes] = (b"", b""),
    unless_through: bytes = b"",
    protocol: int = 0,
) -> bytes:
    data += bytes(-len(data) % 8)
    action = struct.pack("H29sB", 32 + len(data), target, 0) + data
    interface = (unless_through, b"\xff" * len(unless_through))
    match = (*destination, *interface, protocol, 0, _INVERT_INTERFACE if unless_through else 0)
    return _ENTRY.pack(*match, 0, _ENTRY.size, _ENTRY.size + len(action), 0, 0, 0) + action


def _redirect_to(port: int) -> None:
    own = (socket.inet_aton(OWN_ADDRESS), b"\xff" * 4)
    drop = struct.pack("i", -1)
    accept = struct.pack("i", -2)
    to_port = struct.pack("II8x", 1, _PORT_SPECIFIED) + struct.pack("!HH", port, port)
    policy = _rule(b"", accept)
    # Networks that the user adds are left alone.
    # Dropping the rest makes UDP and ICMP fail at once, where they would time out.
    output = [
        _rule(b"", accept, unless_through=b"lo\0"),
        _rule(b"", accept, destination=(b"\x7f\0\0\0", b"\xff\0\0\0")),
        _rule(b"", accept, destination=own),
        _rule(b"REDIRECT", to_port, protocol=socket.IPPROTO_TCP),
        _rule(b"", drop),
    ]
    rules = [policy, policy, *output, policy, policy, _rule(b"ERROR", b"ERROR".ljust(30, b"\0"))]
    size = len(policy)
    output_end = 2 * size + sum(map(len, output))
    starts = (0, size, 0, 2 * size, output_end + size)
    ends = (0, size, 0, output_end, output_end + size)
    table = b"".join(rules)
    # The kernel writes out the counters of the table that this one replaces.
    counters = ctypes.create_string_buffer(_RULES_IN_EMPTY_TABLE * _COUNTER_BYTES)
    old = (_RULES_IN_EMPTY_TABLE, ctypes.addressof(counters))
    header = _REPLACE.pack(b"nat", _NAT_HOOKS, len(rules), len(table), *starts, *ends, *old)
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as control:
        control.setsockopt(socket.SOL_IP, _IPT_SO_SET_REPLACE, header + table)
