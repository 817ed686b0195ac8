"""DNS inside the guest. A name gets a placeholder address, which a connection turns back into the name."""

import socket
import struct
from typing import NamedTuple

_FIRST_PLACEHOLDER = int.from_bytes(socket.inet_aton("198.19.0.1"))
_PLACEHOLDERS = 0xFFFE
_HEADER = struct.Struct("!2sHHHHH")
_IS_ANSWER = 0x8000
_RECURSION_WANTED = 0x100
_RECURSION_OFFERED = 0x80
_ADDRESS_ON_THE_INTERNET = b"\0\1\0\1"
_TTL_SECONDS = 5
NO_ERROR = 0
SERVER_FAILURE = 2
NO_SUCH_NAME = 3


class Placeholders:
    """A name keeps its address until they have all been handed out, since programs cache them."""

    def __init__(self) -> None:
        self._address_of: dict[str, str] = {}
        self._name_of: dict[str, str] = {}

    def address_of(self, name: str) -> str:
        address = self._address_of.pop(name, None)
        if not address:
            if len(self._address_of) < _PLACEHOLDERS:
                address = socket.inet_ntoa((_FIRST_PLACEHOLDER + len(self._address_of)).to_bytes(4))
            else:
                address = self._address_of.pop(next(iter(self._address_of)))
        self._address_of[name] = address
        self._name_of[address] = name
        return address

    def host_of(self, address: str) -> str:
        return self._name_of.get(address, address)


class Query(NamedTuple):
    number: bytes
    flags: int
    question: bytes
    name: str

    @classmethod
    def parse(cls, packet: bytes) -> "Query":
        """Parse a packet, or raise ValueError if it is not a question."""
        labels = []
        position = _HEADER.size
        while position < len(packet) and 0 < (size := packet[position]) < 64:
            labels.append(packet[position + 1 : position + 1 + size])
            position += 1 + size
        if len(packet) < position + 5 or packet[position]:
            raise ValueError("no question")
        number, flags, *_ = _HEADER.unpack_from(packet)
        if flags & _IS_ANSWER:
            raise ValueError("an answer")
        return cls(number, flags, packet[_HEADER.size : position + 5], b".".join(labels).decode().lower())

    @property
    def wants_address(self) -> bool:
        return self.question.endswith(_ADDRESS_ON_THE_INTERNET)

    def answer(self, code: int, address: str | None = None) -> bytes:
        flags = _IS_ANSWER | self.flags & _RECURSION_WANTED | _RECURSION_OFFERED | code
        packet = _HEADER.pack(self.number, flags, 1, bool(address), 0, 0) + self.question
        if address:
            same_name = 0xC000 | _HEADER.size
            record = (same_name, _ADDRESS_ON_THE_INTERNET, _TTL_SECONDS, 4, socket.inet_aton(address))
            packet += struct.pack("!H4sIH4s", *record)
        return packet
