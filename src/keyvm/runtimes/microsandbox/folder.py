"""The files of a microsandbox machine.

Its disk is in one of two places. While `snapshot` exists, it is there, and any sandbox is a leftover.
Otherwise it is in the sandbox, which microsandbox keeps in its own home.
"""

from pathlib import Path

from keyvm.runtimes.folder import Folder
from keyvm.runtimes.host.files import fsync, link_tree, remove_tree


class SandboxFolder(Folder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.name = f"keyvm-{path.stem}"
        self.snapshot = path / "snapshot"
        self.scratch = path / "scratch"
        # This records which host folders the running sandbox was given.
        self.served = path / "served.json"

    def seal_snapshot(self, loss: str | None = None) -> None:
        self.seal([path for path in self.snapshot.rglob("*") if path.is_file()], loss)

    def take_snapshot(self, made: Path) -> None:
        fsync(*made.rglob("*"), made)
        made.rename(self.snapshot)
        fsync(self.path)
        remove_tree(self.scratch)

    def link_snapshot(self, source: "SandboxFolder") -> None:
        """Share another machine's snapshot through hard links, which is safe because it never changes."""
        link_tree(source.snapshot, self.snapshot)

    def drop_snapshot(self) -> None:
        if self.snapshot.exists():
            remove_tree(self.scratch)
            self.snapshot.rename(self.scratch)
            fsync(self.path)
            remove_tree(self.scratch)
