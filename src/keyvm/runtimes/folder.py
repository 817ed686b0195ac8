"""One machine's files, and the *seal*: the record that says whether its memory image may be used."""

import contextlib
import dataclasses
import json
import os
import uuid
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from keyvm.common import faults
from keyvm.runtimes.contract import Blueprint, CannotRestoreError, HeldFile, MachineError
from keyvm.runtimes.host.files import boot_id, fsync, write_atomically

_FORMAT = 1
COMPRESSED = ".zst"
STAMP_BYTES = 32
_SMALL_BYTES = 2 << 20
_END_BYTES = 4096
# This describes what a machine was booted on, which its memory image needs again.
Hardware = dict[str, str]


@dataclass(frozen=True)
class Seal:
    generation: str
    host_boot_id: str
    # This maps each file of the image to its size.
    files: dict[str, int]
    # This says why there is no image, if only the disk was saved.
    loss: str | None
    digests: dict[str, int]
    # These files, with their processes, caused the loss.
    held: tuple[HeldFile, ...] = ()

    def has(self, name: str) -> bool:
        return name in self.files or name + COMPRESSED in self.files


def new_stamp() -> bytes:
    return uuid.uuid4().hex.encode()


def _digest(path: Path) -> int:
    """Return a checksum. It covers only the ends of a large file, so its writer puts a stamp there."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= _SMALL_BYTES:
            return zlib.crc32(file.read())
        head = file.read(_END_BYTES)
        file.seek(-_END_BYTES, os.SEEK_END)
        return zlib.crc32(head + file.read())


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.description = path / "machine.json"
        self._seal = path / "seal.json"
        self._durable = path / "durable"
        # This file and offset, in or beside the disk, hold the generation of the image that fits the disk.
        self.disk_stamp: tuple[Path, int] | None = None

    def describe(self, blueprint: Blueprint, hardware: Hardware, *, durable: bool) -> None:
        parts = {"format": _FORMAT, "blueprint": dataclasses.asdict(blueprint), "hardware": hardware}
        write_atomically(self.description, json.dumps(parts), durable=durable)

    def read_description(self) -> tuple[Blueprint, Hardware]:
        stored = json.loads(self.description.read_text())
        if stored["format"] != _FORMAT:
            raise MachineError(f"{self.description} was written by a newer keyvm")
        blueprint = stored["blueprint"] | {"owner": tuple(stored["blueprint"]["owner"])}
        return Blueprint(**blueprint), stored["hardware"]

    def note_memory(self, mib: int) -> None:
        """Record a new peak of memory, which the host's limit for the next process must cover."""
        blueprint, hardware = self.read_description()
        if mib > max(blueprint.memory_mib, blueprint.most_mib):
            self.describe(dataclasses.replace(blueprint, most_mib=mib), hardware, durable=True)

    def _stamp_disk(self, stamp: bytes) -> None:
        if self.disk_stamp and self.disk_stamp[0].parent.exists():
            with open(os.open(self.disk_stamp[0], os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                file.seek(self.disk_stamp[1])
                file.write(stamp)

    def _disk_fits(self, seal: Seal) -> bool:
        if not self.disk_stamp or not self.disk_stamp[0].exists():
            return True
        with self.disk_stamp[0].open("rb") as file:
            file.seek(self.disk_stamp[1])
            return file.read(STAMP_BYTES).strip(b"\0") in (b"", seal.generation.encode())

    def _write_seal(self, seal: Seal, image: Iterable[Path], *, durable: bool) -> None:
        paths = {path.relative_to(self.path).as_posix(): path for path in image}
        files = {name: path.stat().st_size for name, path in paths.items()}
        digests = {name: _digest(path) for name, path in paths.items()}
        fields = dataclasses.asdict(dataclasses.replace(seal, files=files, digests=digests))
        write_atomically(self._seal, json.dumps({"format": _FORMAT, **fields}), durable=durable)

    def seal(self, image: Iterable[Path], loss: str | None = None, held: tuple[HeldFile, ...] = ()) -> None:
        """Record that the image and the disk belong together. Until fsync, that holds only for this boot."""
        generation = new_stamp()
        self._stamp_disk(generation)
        faults.reach("image.written")
        self._write_seal(Seal(generation.decode(), boot_id(), {}, loss, {}, held), image, durable=False)
        faults.reach("image.sealed")

    def reseal(self, seal: Seal, image: list[Path]) -> None:
        """Replace the image's files with others that hold the same memory, as durably as they did."""
        if durable := self.is_durable(seal):
            fsync(*image, *{path.parent for path in image})
        faults.reach("image.rewritten")
        self._write_seal(seal, image, durable=durable)
        faults.reach("image.resealed")
        for old in set(self.image_of(seal)) - set(image):
            old.unlink()

    def image_of(self, seal: Seal) -> list[Path]:
        return [self.path / name for name in seal.files]

    def read_seal(self) -> Seal | None:
        try:
            stored = {"digests": {}} | json.loads(self._seal.read_text())
            stored["held"] = tuple(HeldFile(**fields) for fields in stored.get("held", ()))
            return Seal(*(stored[field.name] for field in dataclasses.fields(Seal)))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def sealed_at(self) -> float:
        return self._seal.stat().st_mtime

    def check_seal(self) -> Seal:
        """Return the seal. Raises CannotRestoreError unless all that it lists is still there."""
        seal = self.read_seal()
        if seal is None or not (seal.host_boot_id == boot_id() or self.is_durable(seal)):
            raise CannotRestoreError("host_lost")
        for name, size in seal.files.items():
            path = self.path / name
            is_whole = path.exists() and path.stat().st_size == size
            if not is_whole or seal.digests.get(name) not in (None, _digest(path)):
                raise CannotRestoreError("memory_image_damaged")
        if not self._disk_fits(seal):
            raise CannotRestoreError("memory_image_damaged")
        return seal

    def intact_seal(self) -> Seal | None:
        """Return the seal if all that it lists is there. The image may be resealed or used up meanwhile."""
        while seal := self.read_seal():
            with contextlib.suppress(CannotRestoreError, FileNotFoundError):
                return self.check_seal()
            if self.read_seal() == seal:
                break
        return None

    def check_image(self) -> Seal:
        if loss := (seal := self.check_seal()).loss:
            raise CannotRestoreError(loss, seal.held)
        return seal

    def base_of(self, path: Path) -> Path | None:
        """Return a file that never changes and has most of this image file's content, if there is one."""
        return None

    def is_durable(self, seal: Seal) -> bool:
        return self._durable.exists() and self._durable.read_bytes() == seal.generation.encode()

    def sync_image(self, seal: Seal) -> None:
        """Flush the image to disk. This needs no lock, and stops if a restore takes the files away."""
        image = self.image_of(seal)
        for path in (*image, *{path.parent for path in image}, self._seal):
            try:
                fsync(path)
            except FileNotFoundError:
                return

    def mark_durable(self, seal: Seal) -> None:
        faults.reach("image.synced")
        write_atomically(self._durable, seal.generation)

    def consume(self) -> None:
        """Void the image. Call this before the guest runs, since the image is then older than the disk."""
        self._seal.unlink(missing_ok=True)
        # Without the marker, a seal that came back after a power cut would be void anyway.
        if self._durable.exists():
            self._durable.unlink()
            fsync(self.path)
        self._stamp_disk(new_stamp())
        faults.reach("image.consumed")
