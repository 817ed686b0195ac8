"""Frames on a byte stream that may be cut at any byte and started again.

A frame is kind (1 byte), stream (4), length (2), payload and a non-zero trailer. The host begins every
connection with a run of zeros as long as the longest frame. That completes any frame that was cut, with a
zero trailer that voids it; the remaining zeros fall between frames, where they are skipped.
"""

import re
import struct
from enum import IntEnum
from typing import NamedTuple

_HEADER = struct.Struct(">BIH")
_TRAILER = 0xA5
_NOT_PADDING = re.compile(rb"[^\0]")

MAX_PAYLOAD = 0xFFFF
PADDING = bytes(_HEADER.size + MAX_PAYLOAD + 1)


class ProtocolError(Exception):
    """The peer sent something that no correct peer sends."""


class Kind(IntEnum):
    HELLO = 1
    OPEN = 2
    DATA = 3
    CREDIT = 4
    CLOSE = 5
    # The sender will write no more, and still reads.
    END = 6


class Frame(NamedTuple):
    kind: int
    stream: int
    payload: bytes


def encode(kind: Kind, stream: int, payload: bytes = b"") -> bytes:
    return b"".join((_HEADER.pack(kind, stream, len(payload)), payload, b"\xa5"))


class Decoder:
    """A decoder splits bytes into frames, and holds at most one unfinished frame between calls."""

    def __init__(self) -> None:
        self._pending = b""
        self.voided = 0

    def feed(self, data: bytes) -> list[Frame]:
        buffer = self._pending + data
        frames = []
        position = 0
        while position < len(buffer):
            if buffer[position] == 0:
                found = _NOT_PADDING.search(buffer, position)
                position = found.start() if found else len(buffer)
                continue
            start = position + _HEADER.size
            if start > len(buffer):
                break
            kind, stream, length = _HEADER.unpack_from(buffer, position)
            end = start + length
            if end >= len(buffer):
                break
            if buffer[end] == _TRAILER:
                frames.append(Frame(kind, stream, buffer[start:end]))
            else:
                self.voided += 1
            position = end + 1
        self._pending = buffer[position:]
        return frames
