"""A QEMU machine's disk, which is a chain of qcow2 files on the base image.

The machine writes only to the *top*, `disk.qcow2`. Beneath it may lie *layers*, `disk.1.qcow2` and upwards,
which never change, so that copies share them as hard links. Only the top's header says how many layers count.
"""

import asyncio
import os
import re
import struct
from pathlib import Path

from keyvm.common import faults
from keyvm.runtimes.contract import WORTH_COPYING_EARLY_BYTES
from keyvm.runtimes.folder import STAMP_BYTES
from keyvm.runtimes.host.files import copy_sparse, fsync, link_or_copy
from keyvm.runtimes.host.jail import run_jailed
from keyvm.runtimes.host.usage import allocated_bytes
from keyvm.runtimes.images.disks import ROOT_DISK

# Each layer can be as large as the disk, and a read may have to look in each.
MAX_LAYERS = 4
# The header of a qcow2 file has its first cluster to itself, and uses only the start.
STAMP_OFFSET = 65536 - STAMP_BYTES
# These are the header's offset and length of the backing file's name, and the disk's size.
_HEADER = struct.Struct(">8xQI4xQ")
_LAYER_IN_JAIL = re.compile(rb"/machine/layer\.(\d)")


def backing_of(depth: int) -> tuple[str, str]:
    """Return the path in the jail, and the format, of what lies beneath a top with this many layers."""
    return (f"/machine/layer.{depth}", "qcow2") if depth else (f"/base/{ROOT_DISK}", "raw")


class Disk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.top = folder / "disk.qcow2"
        self.split_draft = folder / "disk.split"
        self.merge_draft = folder / "disk.merged"

    def _read_header(self) -> tuple[int, int]:
        """Return the number of layers and the size. A compromised QEMU may have written anything there."""
        with self.top.open("rb") as top:
            header = top.read(STAMP_OFFSET).ljust(_HEADER.size, b"\0")
        start, length, size = _HEADER.unpack_from(header)
        layer = _LAYER_IN_JAIL.fullmatch(header[start : start + length])
        return int(layer[1]) if layer else 0, size

    def _layer(self, number: int) -> Path:
        return self._folder / f"disk.{number}.qcow2"

    @property
    def layers(self) -> list[Path]:
        return [self._layer(number + 1) for number in range(self._read_header()[0])]

    @property
    def layers_in_jail(self) -> dict[str, Path]:
        return {backing_of(number)[0]: layer for number, layer in enumerate(self.layers, 1)}

    @property
    def shared_depth(self) -> int:
        """Return the number of the highest layer that another machine has too."""
        shared = (number for number, one in enumerate(self.layers, 1) if one.stat().st_nlink > 1)
        return max(shared, default=0)

    @property
    def is_large(self) -> bool:
        return allocated_bytes(self.top) >= WORTH_COPYING_EARLY_BYTES

    @property
    def is_worth_splitting(self) -> bool:
        return self.is_large and len(self.layers) < MAX_LAYERS

    async def make_top(self, tools: Path, path: Path, depth: int, size: int) -> None:
        name, kind = backing_of(depth)
        path.touch()
        create = ["qemu-img", "create", "-q", "-u", "-f", "qcow2", "-F", kind, "-b", name]
        await run_jailed(tools, *create, "/disk", str(size), writable={"/disk": path})

    async def split(self, tools: Path) -> None:
        """Turn the top of a machine that has no process into a layer, under a new, empty top."""
        depth, size = self._read_header()
        await asyncio.to_thread(self.drop_unused)
        await self.make_top(tools, self.split_draft, depth + 1, size)
        os.link(self.top, self._layer(depth + 1))
        faults.reach("disk.linked")
        await asyncio.to_thread(self.replace_top, self.split_draft)

    async def write_merged(self, tools: Path, base: Path, depth: int) -> None:
        """Write a draft of a top that has the content of all layers above this depth."""
        name, kind = backing_of(depth)
        await asyncio.to_thread(copy_sparse, self.top, self.merge_draft)
        await run_jailed(
            tools,
            *("qemu-img", "rebase", "-q", "-f", "qcow2", "-F", kind, "-b", name, "/disk"),
            readable={"/base": base, **self.layers_in_jail},
            writable={"/disk": self.merge_draft},
        )
        await asyncio.to_thread(fsync, self.merge_draft)

    def replace_top(self, draft: Path) -> None:
        """Put a top with the same content in place, with the old one's stamp."""
        with self.top.open("rb") as old, draft.open("r+b") as new:
            os.pwrite(new.fileno(), os.pread(old.fileno(), STAMP_BYTES, STAMP_OFFSET), STAMP_OFFSET)
        fsync(draft, self._folder)
        draft.rename(self.top)
        faults.reach("disk.replaced")
        fsync(self._folder)
        self.drop_unused()

    def drop_unused(self) -> None:
        """Delete the layers that a merge has replaced, and what an interrupted split has left."""
        for path in {self.split_draft, *self._folder.glob("disk.?.qcow2")} - set(self.layers):
            path.unlink(missing_ok=True)

    def take_from(self, source: "Disk") -> None:
        # The top may have been copied while its machine ran.
        if not self.top.exists():
            copy_sparse(source.top, self.top)
        for theirs, ours in zip(source.layers, self.layers, strict=True):
            link_or_copy(theirs, ours)
