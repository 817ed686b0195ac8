"""A layer is a tar file of changes to a root disk. Guests write and apply layers, and the host merges them.

Plain tar has no room for nanoseconds, extended attributes or holes. A layer keeps them in pax headers, in
the forms that GNU tar and libarchive read, since those unpack a merged base.
"""

import copy
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote, unquote

# An entry named `.wh.NAME` that has the header IS_DELETION says that NAME is gone.
WHITEOUT = ".wh."
IS_DELETION = "KEYVM.deleted"
# Layers of the first release lack this header, and have no extended attribute but capabilities.
HAS_ALL_XATTRS = "KEYVM.xattrs"
# A burst's layer begins with this global header if it changes files that the workspace's processes write.
OPEN_FILES = "KEYVM.open"
# An entry of a burst's layer has a fingerprint of what was at its path before, if anything was.
BEFORE = "KEYVM.before"
CAPABILITIES = "security.capability"
MOST_NAMED_CONFLICTS = 100
CHUNK_BYTES = 256 * 1024
END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)

_XATTR = "SCHILY.xattr."
_BILLION = 1_000_000_000
# ext4 can hold the times from 1901 to 2446.
_EARLIEST_SECOND = -(1 << 31)
_LATEST_SECOND = (1 << 34) - (1 << 31) - 1
_DECIMAL_TIME = re.compile(r"(-?)([0-9]{1,19})(?:\.([0-9]*))?")
_SIZE_FIELD = slice(124, 136)
_CHECKSUM_FIELD = slice(148, 156)

# The offset and the length of a part of a file that is not a hole.
Run = tuple[int, int]


def time_header(nanoseconds: int) -> str:
    seconds, fraction = divmod(abs(nanoseconds), _BILLION)
    return f"{'-' * (nanoseconds < 0)}{seconds}.{fraction:09}"


def set_mtime(header: tarfile.TarInfo, nanoseconds: int) -> None:
    header.mtime = nanoseconds // _BILLION
    if nanoseconds % _BILLION:
        header.pax_headers = {**header.pax_headers, "mtime": time_header(nanoseconds)}


def time_of(member: tarfile.TarInfo, name: str = "mtime") -> int:
    """Return nanoseconds, which tarfile's own float cannot hold. A missing time is taken to be the mtime."""
    text = member.pax_headers.get(name) or member.pax_headers.get("mtime", "")
    if exact := _DECIMAL_TIME.fullmatch(text):
        nanoseconds = int(exact[1] + exact[2] + (exact[3] or "")[:9].ljust(9, "0"))
    else:
        nanoseconds = int(min(max(member.mtime, _EARLIEST_SECOND), _LATEST_SECOND)) * _BILLION
    return min(max(nanoseconds, _EARLIEST_SECOND * _BILLION), _LATEST_SECOND * _BILLION)


def set_xattrs(header: tarfile.TarInfo, xattrs: Mapping[str, bytes]) -> None:
    def keyword(name: str) -> str:
        # A keyword must be UTF-8 without an equals sign.
        return _XATTR + re.sub("[%=\udc80-\udcff]", lambda found: quote(raw(found[0])), name)

    added = {keyword(name): value.decode(errors="surrogateescape") for name, value in xattrs.items()}
    header.pax_headers = {**header.pax_headers, **added}


def xattrs_of(member: tarfile.TarInfo) -> dict[str, bytes]:
    """Return the entry's extended attributes, which include its access control lists."""
    return {
        unquote(keyword.removeprefix(_XATTR), errors="surrogateescape"): raw(value)
        for keyword, value in member.pax_headers.items()
        if keyword.startswith(_XATTR)
    }


def raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def encode_header(header: tarfile.TarInfo, runs: Sequence[Run] = ()) -> bytes:
    """Return all that precedes an entry's content, which is the bytes of its runs and then their padding."""
    stored = sum(length for _, length in runs)
    if stored == header.size:
        return header.tobuf(tarfile.PAX_FORMAT, "utf-8")
    numbers = [len(runs) + 1, *(number for run in runs for number in run), header.size, 0]
    table = b"".join(b"%d\n" % number for number in numbers)
    table += padding(len(table))
    sparse = copy.copy(header)
    sparse.size = 0
    sparse.pax_headers = {
        **header.pax_headers,
        "GNU.sparse.major": "1",
        "GNU.sparse.minor": "0",
        "GNU.sparse.realsize": str(header.size),
    }
    blocks = sparse.tobuf(tarfile.PAX_FORMAT, "utf-8")
    last = _with_size(blocks[-tarfile.BLOCKSIZE :], len(table) + stored)
    return blocks[: -tarfile.BLOCKSIZE] + last + table


def _with_size(header_block: bytes, size: int) -> bytes:
    """Put a size in a header. From 8 GiB, tarfile would use a pax header and misread it for a sparse file."""
    block = bytearray(header_block)
    block[_SIZE_FIELD] = b"\x80" + size.to_bytes(11)
    block[_CHECKSUM_FIELD] = b" " * 8
    block[_CHECKSUM_FIELD] = b"%06o\0 " % sum(block)
    return bytes(block)


def runs_of(archive: tarfile.TarFile, member: tarfile.TarInfo) -> list[Run]:
    """Return the runs of the file whose header was read last. Raise tarfile.ReadError if they are false."""
    table: Sequence[Run] | None = member.sparse  # type: ignore[assignment]
    runs = [run for run in ([(0, member.size)] if table is None else table) if run[1]]
    end = 0
    for offset, length in runs:
        if offset < end or length < 0:
            raise tarfile.ReadError("the parts of a sparse file overlap")
        end = offset + length
    if end > member.size or sum(length for _, length in runs) > archive.offset - member.offset_data:
        raise tarfile.ReadError("a file has less content than its header says")
    return runs


def chunks_of_runs(runs: Sequence[Run]) -> Iterator[Run]:
    for offset, length in runs:
        for start in range(offset, offset + length, CHUNK_BYTES):
            yield start, min(CHUNK_BYTES, offset + length - start)


def read_runs(archive: tarfile.TarFile, runs: Sequence[Run]) -> Iterator[tuple[int, bytes]]:
    """Yield the content of that file in chunks, each with its offset. The archive must be a stream."""
    assert archive.fileobj
    for start, size in chunks_of_runs(runs):
        if len(chunk := archive.fileobj.read(size)) < size:
            raise tarfile.ReadError("unexpected end of data")
        yield start, chunk
