"""A client's configuration file, with its byte order mark and line ends kept."""

import difflib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from keyvm.common import spaces
from keyvm.common.errors import KeyvmError
from keyvm.mcp.shell.clients import jsonc, toml
from keyvm.mcp.shell.clients.edits import Edit, FormatError, Keys

_BOM = "\ufeff"


@dataclass(frozen=True)
class Change:
    path: Path
    name: str
    before: str
    after: str

    def diff(self) -> str:
        before, after = (text.removeprefix(_BOM).splitlines() for text in (self.before, self.after))
        lines = difflib.unified_diff(before, after, f"a/{self.name}", f"b/{self.name}", lineterm="")
        return "".join(f"{line}\n" for line in lines).encode(errors="replace").decode()

    def write(self) -> None:
        """Write in place, so that the file keeps its mode."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(self.after.encode(errors="surrogateescape"))
        except OSError as error:
            message = f"{self.name} could not be written: {error.strerror}."
            raise KeyvmError(
                "conflict", message, reason="config_not_written", hint="Fix that and run it again."
            ) from None


class ConfigFile:
    """A file to edit. Every failure raises `KeyvmError` with the reason `invalid_config_file`."""

    def __init__(self, project: Path, name: str) -> None:
        self._path = project / name
        self._name = name
        self._text = ""
        self._format = toml if name.endswith(".toml") else jsonc
        with self._as_keyvm_error():
            if os.path.realpath(self._path) != os.path.join(os.path.realpath(project), *name.split("/")):
                raise FormatError(
                    "it is behind a symbolic link, where the sandbox might be able to change it"
                )
            self._original = self._path.read_bytes().decode() if self._path.exists() else ""
        body = self._original.removeprefix(_BOM)
        self._crlf = 0 < body.count("\r\n") == body.count("\n")
        self._text = body.replace("\r\n", "\n") if self._crlf else body

    def value_at(self, keys: Keys) -> object:
        with self._as_keyvm_error():
            value = self._format.load(self._text)
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def change(self, edits: Sequence[Edit]) -> Change | None:
        text = self._text
        with self._as_keyvm_error():
            for edit in edits:
                text = self._format.apply(text, edit)
            if text == self._text:
                return None
            nearest = next(path for path in (self._path, *self._path.parents) if path.exists())
            if not os.access(nearest, os.W_OK) or (nearest != self._path and not nearest.is_dir()):
                raise FormatError(f"{nearest.name} cannot be written to")
        bom = _BOM if self._original.startswith(_BOM) else ""
        return Change(
            self._path, self._name, self._original, bom + (text.replace("\n", "\r\n") if self._crlf else text)
        )

    @contextmanager
    def _as_keyvm_error(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:
            raise self._refusal("it is not UTF-8 text") from None
        except OSError as error:
            raise self._refusal(str(error.strerror)) from None
        except FormatError as error:
            if odd := spaces.odd_space_in(self._text):
                raise self._refusal(f"on line {odd[0]} {odd[1]}") from None
            raise self._refusal(str(error)) from None

    def _refusal(self, why: str) -> KeyvmError:
        return KeyvmError(
            "validation_failed",
            f"{self._name} cannot be edited: {why}. No file was changed.",
            reason="invalid_config_file",
            hint="Correct it and run `keyvm init` again.",
        )
