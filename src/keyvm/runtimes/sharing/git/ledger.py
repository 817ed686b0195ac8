"""A file in keyvm's home that guards add lines to, and that outlasts every workspace."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.host_files import Creator


class Ledger:
    """Each line is a JSON list whose first item says what kind of fact it is."""

    def __init__(self, path: str, creator: Creator) -> None:
        self._path = path
        self._creator = creator
        self._read_bytes = 0

    @property
    def exists(self) -> bool:
        return host_files.exists(self._path)

    def news(self) -> Iterator[list[Any]]:
        """Yield the facts that any guard has added since the last call."""
        if not self.exists or os.stat(self._path).st_size == self._read_bytes:
            return
        with open(self._path, "rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        for line in lines:
            # A full disk may have cut a line short.
            with contextlib.suppress(ValueError):
                yield json.loads(line)

    def add(self, facts: Iterable[Iterable[object]]) -> None:
        if not self.exists:
            self._creator.folder(os.path.dirname(self._path))
            with contextlib.suppress(FileExistsError):
                self._creator.file(self._path, 0o600)
        if lines := "".join(json.dumps(list(fact)) + "\n" for fact in facts):
            with open(self._path, "ab") as file:
                file.write(f"\n{lines}".encode())
