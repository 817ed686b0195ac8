"""Commands that refresh or remove what keyvm has put on this computer."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from keyvm.cli.commands import daemon
from keyvm.cli.output import confirm_deletion, tell
from keyvm.common.errors import KeyvmError
from keyvm.common.home import CACHE_ENTRIES, HOME_ENTRIES, Home, cache_folder, settings_folder

_NAMED_PACKAGES = 8


def update() -> None:
    """Build QEMU, gVisor, the kernel and the built-in templates again from Debian's current packages."""
    from keyvm.cli import preparation

    if not preparation.builds_from_debian():
        hint = "Its programs come with the microsandbox package, so install a newer keyvm."
        raise KeyvmError("conflict", "The microsandbox runtime has nothing to update.", hint=hint)
    preparation.prepare_host(None)
    changed = preparation.run(preparation.update_images)
    for image, packages in changed.items():
        more = f" and {len(packages) - _NAMED_PACKAGES} more" * (len(packages) > _NAMED_PACKAGES)
        print(f"{image}: {', '.join(packages[:_NAMED_PACKAGES])}{more}")
    if changed:
        print("New workspaces get these. `keyvm ws upgrade KEY` moves an existing one to the new programs,")
        print(
            "and `sudo apt-get upgrade` in it renews its own packages. `keyvm prune` frees what is left over."
        )
    else:
        print("Nothing has changed.")


def _own_entries(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return what keyvm has made in a folder. A setting may name a folder that has other things too."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _remove(paths: list[Path]) -> None:
    import asyncio
    import shutil

    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=sys.platform == "linux")
        else:
            path.unlink(missing_ok=True)
    if sys.platform == "linux" and (left := [path for path in paths if path.exists()]):
        from keyvm.runtimes.host import ids

        asyncio.run(ids.remove(*left))


def uninstall(yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False) -> None:
    """Delete every workspace, and all else that keyvm has put on this computer for this user."""
    from keyvm.cli import preparation

    home = Home.from_environment()
    cache = cache_folder()
    # Names such as `images` are common, so a folder must first be known for keyvm's.
    marks = {home.root: (home.database, home.node_mark, home.images / "v1"), cache: (cache / "images/v1",)}
    folders = {home.root: HOME_ENTRIES, cache: CACHE_ENTRIES, settings_folder(): ("*",)}
    doomed = {
        folder: patterns
        for folder, patterns in folders.items()
        if any(mark.exists() for mark in marks.get(folder, (folder,)))
    }
    if home.node_mark.exists() and home.has_daemon():
        raise KeyvmError("conflict", "This home's cluster node is running.", hint="Drain and stop it first.")
    for folder, patterns in doomed.items():
        tell(f"{folder}: {', '.join(path.name for path in _own_entries(folder, patterns))}")
    confirm_deletion("Delete these for good, with every workspace, volume and secret?", yes=yes)
    if home.database.exists() and (home.has_daemon() or any(home.machines.glob("*/*.pid"))):
        daemon.stop_even_if_dead()
    for folder, patterns in doomed.items():
        _remove(_own_entries(folder, patterns))
        if others := sorted(path.name for path in folder.iterdir()):
            print(f"{folder} stays, because keyvm has not made {', '.join(others[:10])}.")
        elif not folder.is_symlink():
            folder.rmdir()
    preparation.unprepare_host()
    print(
        "keyvm's data is gone. Its Python package remains, and so does what `keyvm init` wrote in projects."
    )
    print("So do any system packages and subordinate ids from `keyvm setup`, which other programs may use.")
