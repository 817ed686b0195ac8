"""The guard's explanations, which wait in a file of the machine for the result of its next command."""

import contextlib

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.host_files import Creator

_MAX_REFUSALS = 4
_MAX_REMARKS = 8
_MAX_CHARACTERS = 700


class Remarks:
    def __init__(self, path: str, creator: Creator) -> None:
        self._path = path
        self._creator = creator

    def add(self, remark: str, most: int = _MAX_REMARKS) -> None:
        half = _MAX_CHARACTERS // 2
        short = remark if len(remark) <= _MAX_CHARACTERS else f"{remark[:half]}…{remark[-half:]}"
        line = "".join(one if one.isprintable() else "?" for one in short).encode()
        with contextlib.suppress(OSError):
            lines = host_files.read(self._path).splitlines()
            if line not in lines and len(lines) < most:
                content = b"\n".join([*lines, line])
                self._creator.replace(self._path, content, 0o600)

    def add_refusal(self, remark: str) -> None:
        """Add a refusal, and leave room for other remarks, since one command can cause thousands."""
        self.add(remark, _MAX_REFUSALS)
