"""Reading and changing the graph of objects in gVisor's `checkpoint.img` (its pkg/state/wire).

The file names its types and their fields, so nothing here depends on a layout in memory. Only the objects
that are asked for are decoded, and only those that were changed are encoded again.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

(
    _BOOL, _INT, _UINT, _FLOAT32, _FLOAT64, _NIL, _REF, _STRING, _SLICE, _ARRAY, _MAP, _STRUCT,
    _NO_FIELDS, _FIELDS, _INTERFACE, _COMPLEX64, _COMPLEX128, _TYPE,
) = range(18)  # fmt: skip
_SPEC_ID, _SPEC_POINTER, _SPEC_ARRAY, _SPEC_SLICE, _SPEC_MAP, _SPEC_NIL = range(6)
_HAS_OBJECTS = 1 << 63
_DIGEST_BYTES = 32
# gVisor writes nearly every byte as a chunk of its own.
_SINGLE_BYTES = re.compile(rb"(?:\0\0\0\x01.)++", re.DOTALL)


class Signed(int):
    """This stands for a Go int, while a plain int stands for an unsigned one."""


@dataclass(frozen=True)
class Ref:
    """A ref points to an object or, through `path` (innermost field first), to a part of one."""

    target: int
    path: tuple[bytes | int, ...] = ()
    # This is the encoded type of the whole object, which a pointer to a part must give.
    spec: bytes = b""


@dataclass
class Struct:
    """A field that is None has the zero value of its type."""

    type_id: int
    fields: dict[str, Any]


@dataclass(frozen=True)
class Interface:
    spec: bytes
    value: Any


@dataclass(frozen=True)
class _Opaque:
    kind: int
    encoded: bytes


def _number(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _signed(value: int) -> bytes:
    return _number(value << 1 if value >= 0 else ~(value << 1))


def spec_of(type_id: int, *, pointer: bool = False) -> bytes:
    return bytes([_SPEC_POINTER, _SPEC_ID] if pointer else [_SPEC_ID]) + _number(type_id)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0
        self.types: list[tuple[str, list[str]]] = []

    def number(self) -> int:
        value = shift = 0
        while True:
            byte = self.data[self.at]
            self.at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
            shift += 7

    def _signed(self) -> int:
        value = self.number()
        return ~(value >> 1) if value & 1 else value >> 1

    def _bytes(self, count: int) -> bytes:
        self.at += count
        return self.data[self.at - count : self.at]

    def _string(self) -> bytes:
        return self._bytes(self.number())

    def _spec(self) -> bytes:
        start = self.at
        kind = self.number()
        if kind in (_SPEC_ID, _SPEC_ARRAY):
            self.number()
        for _ in range({_SPEC_ID: 0, _SPEC_NIL: 0, _SPEC_MAP: 2}.get(kind, 1)):
            self._spec()
        return self.data[start : self.at]

    def _ref(self) -> Ref:
        target = self.number()
        steps = (self._signed() for _ in range(self.number()))
        path = tuple(step if step >= 0 else self._bytes(-step) for step in steps)
        return Ref(target, path, self._spec() if path else b"")

    def _skip_row(self, columns: int) -> None:
        """Skip an array or a map, which gives the kind of its first entry alone."""
        if not (count := self.number()):
            return
        kinds = []
        for _ in range(columns):
            kinds.append(self.number())
            self.skip(kinds[-1])
        if kinds[0] <= _FLOAT64 and columns == 1:
            self._skip_numbers(count - 1)
            return
        for _ in range(count - 1):
            for kind in kinds:
                self.skip(kind)

    def _skip_numbers(self, count: int) -> None:
        while count:
            count -= len(self._bytes(count).translate(None, _CONTINUED))
            if self.at > len(self.data):
                raise IndexError("the image ends inside an array")

    def skip(self, kind: int) -> None:
        """Skip a value. Nearly all of the time goes here, so the common kinds are handled without a call."""
        data = self.data
        at = self.at
        left = 0
        while True:
            if kind == _STRUCT:
                while data[at] > 0x7F:
                    at += 1
                at += 1
                left += 1
            elif kind <= _FLOAT64:
                while data[at] > 0x7F:
                    at += 1
                at += 1
            elif kind == _FIELDS and data[at] < 0x80:
                left += data[at]
                at += 1
            elif kind not in (_NIL, _NO_FIELDS):
                self.at = at
                left += self._skip_other(kind)
                at = self.at
            while left and data[at] == _NIL:
                left -= 1
                at += 1
            if not left:
                self.at = at
                return
            left -= 1
            kind = data[at]
            at += 1

    def _skip_other(self, kind: int) -> int:
        """Skip a value of a rarer kind, and return how many more values belong to it."""
        if kind in (_SLICE, _COMPLEX64, _COMPLEX128):
            self._skip_numbers(2)
        if kind in (_REF, _SLICE):
            self.number()
            if steps := self.number():
                for _ in range(steps):
                    step = self._signed()
                    self.at += max(-step, 0)
                self._spec()
        elif kind == _STRING:
            self._string()
        elif kind in (_ARRAY, _MAP):
            self._skip_row(1 if kind == _ARRAY else 2)
        elif kind == _INTERFACE:
            self._spec()
            return 1
        elif kind == _FIELDS:
            return self.number()
        elif kind not in (_COMPLEX64, _COMPLEX128):
            raise ValueError(f"the image has a value of the unknown kind {kind}")
        return 0

    def _struct(self) -> Struct:
        type_id = self.number()
        kind = self.number()
        if kind == _NO_FIELDS:
            return Struct(type_id, {})
        values = (
            [self.value(self.number()) for _ in range(self.number())]
            if kind == _FIELDS
            else [self.value(kind)]
        )
        return Struct(type_id, dict(zip(self.types[type_id - 1][1], values, strict=True)))

    def _map(self) -> dict[Any, Any]:
        entries = {}
        if count := self.number():
            key = self.value(key_kind := self.number())
            entries[key] = self.value(value_kind := self.number())
            for _ in range(count - 1):
                key = self.value(key_kind)
                entries[key] = self.value(value_kind)
        return entries

    def value(self, kind: int) -> Any:
        if kind == _NIL:
            return None
        if kind == _STRUCT:
            return self._struct()
        if kind in (_UINT, _BOOL):
            return self.number() if kind == _UINT else bool(self.number())
        if kind == _INT:
            return Signed(self._signed())
        if kind == _REF:
            return self._ref()
        if kind == _STRING:
            return self._string()
        if kind == _INTERFACE:
            return Interface(self._spec(), self.value(self.number()))
        if kind == _MAP:
            return self._map()
        start = self.at
        self.skip(kind)
        return _Opaque(kind, self.data[start : self.at])

    def graph(self) -> dict[int, slice]:
        """Read one graph's types, and return where each of its objects is."""
        count = self.number() ^ _HAS_OBJECTS
        self.types = []
        places: dict[int, slice] = {}
        while len(places) < count:
            if self.number() == _TYPE:
                name = self._string().decode()
                self.types.append((name, [self._string().decode() for _ in range(self.number())]))
                continue
            identity = self.number()
            start = self.at
            self.skip(self.number())
            places[identity] = slice(start, self.at)
        return places


_CONTINUED = bytes(range(0x80, 0x100))


def _encode(value: Any) -> bytes:
    """Encode a value. The first byte of the result is its kind."""
    match value:
        case None:
            return bytes([_NIL])
        case bool():
            return bytes([_BOOL, value])
        case Signed():
            return bytes([_INT]) + _signed(value)
        case int():
            return bytes([_UINT]) + _number(value)
        case bytes():
            return bytes([_STRING]) + _number(len(value)) + value
        case Ref(target, path, spec):
            steps = (_signed(-len(one)) + one if isinstance(one, bytes) else _signed(one) for one in path)
            return bytes([_REF]) + _number(target) + _number(len(path)) + b"".join(steps) + spec
        case Interface(spec, inner):
            return bytes([_INTERFACE]) + spec + _encode(inner)
        case Struct(type_id, fields):
            count = {0: bytes([_NO_FIELDS]), 1: b""}.get(len(fields), bytes([_FIELDS]) + _number(len(fields)))
            return bytes([_STRUCT]) + _number(type_id) + count + b"".join(map(_encode, fields.values()))
        case dict():
            parts = [_encode(one) for pair in value.items() for one in pair]
            return (
                bytes([_MAP]) + _number(len(value)) + b"".join([*parts[:2], *(one[1:] for one in parts[2:])])
            )
    return bytes([value.kind]) + bytes(value.encoded)


def _join_chunks(content: bytes, at: int) -> bytes:
    parts = []
    while at < len(content):
        if run := _SINGLE_BYTES.match(content, at):
            parts.append(content[at + 4 : run.end() : 5])
            at = run.end()
        else:
            end = at + 4 + int.from_bytes(content[at : at + 4])
            parts.append(content[at + 4 : end])
            at = end
    return b"".join(parts)


class Image:
    """An image holds the objects of a saved kernel. Other content raises ValueError or IndexError."""

    def __init__(self, content: bytes) -> None:
        # A magic number and the length of the metadata come first, and a digest of those three follows.
        self._header = content[: 16 + int.from_bytes(content[8:16]) + _DIGEST_BYTES]
        self._reader = _Reader(_join_chunks(content, len(self._header)))
        # The first graph describes the processor.
        self._reader.graph()
        self._start = self._reader.at
        self._places = self._reader.graph()
        self._end = self._reader.at
        self._objects: dict[int, Any] = {}
        self._last = max(self._places)
        self._type_ids = {name: number for number, (name, _) in enumerate(self._reader.types, 1)}

    def type_id(self, name: str) -> int:
        return self._type_ids[name]

    def __getitem__(self, identity: int) -> Any:
        """Return an object. Whatever the caller changes in it is written by `to_bytes`."""
        if identity not in self._objects:
            self._reader.at = self._places[identity].start
            self._objects[identity] = self._reader.value(self._reader.number())
        return self._objects[identity]

    def find(self, type_name: str) -> Iterator[int]:
        start = bytes([_STRUCT]) + _number(self._type_ids.get(type_name, 0))
        data = self._reader.data
        return (identity for identity, place in self._places.items() if data.startswith(start, place.start))

    def new_struct(self, type_name: str, **fields: Any) -> Struct:
        type_id = self.type_id(type_name)
        return Struct(type_id, dict.fromkeys(self._reader.types[type_id - 1][1]) | fields)

    def add(self, value: Any) -> int:
        self._last += 1
        self._objects[self._last] = value
        return self._last

    def to_bytes(self) -> bytes:
        data = self._reader.data
        self._reader.at = self._start
        self._reader.number()
        added = [identity for identity in self._objects if identity not in self._places]
        parts = [data[: self._start], _number(_HAS_OBJECTS | len(self._places) + len(added))]
        copied = self._reader.at
        for identity in sorted(self._objects.keys() & self._places.keys()):
            parts += [data[copied : self._places[identity].start], _encode(self._objects[identity])]
            copied = self._places[identity].stop
        parts.append(data[copied : self._end])
        parts += [_encode(identity) + _encode(self._objects[identity]) for identity in added]
        body = b"".join([*parts, data[self._end :]])
        return self._header + len(body).to_bytes(4) + body
