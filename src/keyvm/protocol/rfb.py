"""Taking all input out of what a VNC client sends (RFC 6143, with no authentication)."""

import struct

_GREETING = b"RFB 003.008\n\x01"
_SET_ENCODINGS = 2
_CUT_TEXT = 6
_FENCE = 248
_SET_DESKTOP_SIZE = 251
# For each type of message, this has the size of its fixed part and whether it passes.
_MESSAGES = {
    0: (20, True),
    _SET_ENCODINGS: (4, True),
    3: (10, True),
    4: (8, False),
    5: (6, False),
    _CUT_TEXT: (8, False),
    150: (10, True),
    _FENCE: (9, True),
    _SET_DESKTOP_SIZE: (8, False),
}
# These extend keys, buttons and clipboard. They change messages' sizes, so the server must not get them.
_UNWANTED_ENCODINGS = {-258, -316, -1063131698}
_MAX_MESSAGE_BYTES = 1 << 20


def _variable_size(head: bytes) -> int:
    if head[0] == _SET_ENCODINGS:
        return 4 * int.from_bytes(head[2:4])
    if head[0] == _CUT_TEXT:
        return int.from_bytes(head[4:8])
    return {_FENCE: head[-1], _SET_DESKTOP_SIZE: 16 * head[-2]}.get(head[0], 0)


def _with_plain_encodings(message: bytes) -> bytes:
    kept = [one for (one,) in struct.iter_unpack(">i", message[4:]) if one not in _UNWANTED_ENCODINGS]
    return struct.pack(f">BxH{len(kept)}i", _SET_ENCODINGS, len(kept), *kept)


class ViewOnly:
    def __init__(self) -> None:
        self._greeted = 0
        self._unread = bytearray()

    def passed(self, data: bytes) -> bytes:
        """Return what the server may see of these next bytes. Raise ValueError at anything unknown."""
        # One more byte asks to share the desktop.
        greeting = data[: len(_GREETING) + 1 - self._greeted]
        if not _GREETING.startswith(
            greeting[: len(_GREETING) - self._greeted], min(self._greeted, len(_GREETING))
        ):
            raise ValueError("not RFB 3.8 without authentication")
        self._greeted += len(greeting)
        self._unread += data[len(greeting) :]
        return greeting + b"".join(iter(self._take_message, None))

    def _take_message(self) -> bytes | None:
        if not self._unread:
            return None
        if (kind := self._unread[0]) not in _MESSAGES:
            raise ValueError(f"an RFB message of type {kind}")
        size, passes = _MESSAGES[kind]
        if len(self._unread) >= size:
            size += _variable_size(bytes(self._unread[:size]))
        if size > _MAX_MESSAGE_BYTES:
            raise ValueError("an oversized RFB message")
        if len(self._unread) < size:
            return None
        message = bytes(self._unread[:size])
        del self._unread[:size]
        return _with_plain_encodings(message) if kind == _SET_ENCODINGS else message * passes
