"""What a command wrote to one stream: its start and its end, addressed by byte offset."""

HEAD_BYTES = 1 << 20
TAIL_BYTES = 4 << 20
LEAST_BYTES = 64 << 10


class Output:
    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0

    @classmethod
    def of(cls, head: bytes, tail: bytes, size: int) -> "Output":
        output = cls()
        output._head = bytearray(head)
        output._tail = bytearray(tail)
        output.size = size
        return output

    @property
    def parts(self) -> tuple[bytes, bytes]:
        return bytes(self._head), bytes(self._tail)

    @property
    def stored(self) -> int:
        return len(self._head) + len(self._tail)

    @property
    def _tail_offset(self) -> int:
        return self.size - len(self._tail)

    def append(self, data: bytes) -> None:
        self._tail += data
        self.size += len(data)

    def trim(self, head: int, tail: int, keep_from: int | None = None) -> None:
        """Keep the first `head` bytes, the last `tail`, and all from the offset `keep_from`."""
        if keep_from is not None:
            tail = max(tail, self.size - keep_from)
        del self._head[head:]
        excess = len(self._tail) - tail
        if excess > 0:
            if len(self._head) == self._tail_offset:
                self._head += self._tail[: min(excess, head - len(self._head))]
            del self._tail[:excess]

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Return the first kept offset at or after `offset`, and up to `limit` bytes from there."""
        if offset < len(self._head):
            data = self._head[offset : offset + limit]
            if len(self._head) == self._tail_offset:
                data += self._tail[: limit - len(data)]
            return offset, bytes(data)
        offset = min(max(offset, self._tail_offset), self.size)
        start = offset - self._tail_offset
        return offset, bytes(self._tail[start : start + limit])

    def read_end(self, limit: int) -> tuple[int, bytes]:
        offset = max(0, self.size - limit)
        if len(self._head) < self._tail_offset:
            offset = max(offset, self._tail_offset)
        return self.read(offset, limit)

    def excerpt(self, limit: int) -> tuple[bytes, bytes]:
        """Return the start and the end, in `limit` bytes together. Output that fits is all start."""
        if self.size <= limit and self.stored == self.size:
            return self.read(0, limit)[1], b""
        offset, head = self.read(0, limit // 2)
        if offset:
            head = b""
        return head, self.read_end(min(limit - len(head), self.size - len(head)))[1]
