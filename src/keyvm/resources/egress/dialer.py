"""Resolving, checking and dialling a host. The address that is checked is the one that is dialled."""

import asyncio
import ipaddress
import os
import socket
from concurrent.futures import ThreadPoolExecutor

from keyvm.resources.egress import this_host
from keyvm.resources.egress.policy import Address, Host, Range, embedded_address, may_dial, may_dial_mirror
from keyvm.resources.egress.refusals import DeniedError, UnreachableError

# In a guest, localhost is the guest. This name and those under it mean the host's loopback.
HOST_ALIAS = "host.keyvm.internal"
_LOOPBACK = ipaddress.ip_address("127.0.0.1")
_LOOKUP_THREADS = 32
_MAX_ADDRESSES = 6
_CONNECT_SECONDS = 30
_SECONDS_BEFORE_NEXT_ADDRESS = 4


def is_host_alias(host: Host) -> bool:
    return f".{host}".endswith(f".{HOST_ALIAS}")


class Dialler:
    def __init__(self, permitted: list[Range], daemon_ports: set[int]) -> None:
        self._permitted = permitted
        self.daemon_ports = daemon_ports
        # Lookups have their own threads, since slow ones would starve the rest of the daemon.
        self._threads = ThreadPoolExecutor(_LOOKUP_THREADS, thread_name_prefix="lookup")

    async def resolve(self, host: Host) -> list[Address]:
        """Return the host's addresses, or an empty list if its name is not found."""
        if not isinstance(host, str):
            return [host]
        if is_host_alias(host):
            return [_LOOPBACK]
        loop = asyncio.get_running_loop()
        try:
            found = await loop.run_in_executor(
                self._threads, socket.getaddrinfo, host.encode(), None, socket.AF_UNSPEC, socket.SOCK_STREAM
            )
        except socket.gaierror:
            return []
        return list(dict.fromkeys(ipaddress.ip_address(entry[4][0]) for entry in found))

    def judge(self, host: Host, addresses: list[Address], port: int | None, is_mirror: bool) -> list[Address]:
        """Return the addresses that may be dialled. Raise DeniedError if all of them are denied."""
        passed = []
        denial = None
        for address in addresses:
            inner = embedded_address(address)
            is_own = any(one and _leads_here(one) for one in (address, inner))
            if is_own and port in self.daemon_ports:
                denial = denial or DeniedError(host, "daemon_port")
            elif may_dial(address, self._permitted, is_own=is_own) or (
                is_mirror and may_dial_mirror(address)
            ):
                passed.append(address)
            else:
                denial = denial or DeniedError(host, "internal_address", address)
        if denial and not passed:
            raise denial
        return passed


def _leads_here(address: Address) -> bool:
    return address.is_loopback or address.is_unspecified or this_host.is_own_address(address)


async def connect(addresses: list[Address], port: int) -> socket.socket:
    """Connect to the first address that answers, or raise UnreachableError."""
    # The families take turns, since one of them may be broken as a whole.
    families = [
        [one for one in addresses if (one.version == addresses[0].version) is same] for same in (True, False)
    ]
    turns = sorted(
        ((turn, one) for family in families for turn, one in enumerate(family)), key=lambda x: x[0]
    )
    candidates = [address for _, address in turns[:_MAX_ADDRESSES]]
    problem = "the name was not found"
    for address in candidates:
        try:
            async with asyncio.timeout(
                _CONNECT_SECONDS if address is candidates[-1] else _SECONDS_BEFORE_NEXT_ADDRESS
            ):
                return await _connect_to(address, port)
        except OSError as error:
            problem = os.strerror(error.errno).lower() if error.errno else "no answer"
    raise UnreachableError(problem)


async def _connect_to(address: Address, port: int) -> socket.socket:
    connection = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
    except BaseException:
        connection.close()
        raise
    return connection
