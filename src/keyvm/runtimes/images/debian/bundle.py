"""Bundles: folders of packages from which a Debian system's own apt installs, with no network."""

import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from keyvm.runtimes.host.files import link_or_copy
from keyvm.runtimes.images.debian.index import Index, Package

SCRIPT = "install.sh"
LIST_INSTALLED = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package} ${Version}\\n"]


def parse_installed(listing: str) -> dict[str, str]:
    return dict(re.findall(r"^installed (\S+) (\S+)$", listing, re.MULTILINE))


def lacking(index: Index, names: Iterable[str], installed: Mapping[str, str]) -> list[Package]:
    """Return what a system may need for these packages. It has the rest in the very same version."""
    return [one for one in index.closure(names, installed) if installed.get(one.name) != one.version]


def write_bundle(files: Mapping[Package, Path], folder: Path) -> None:
    folder.mkdir()
    shutil.copy(Path(__file__).with_name(SCRIPT), folder)
    with (folder / "Packages").open("w", encoding="utf-8") as listing:
        for package, file in files.items():
            fields = {**package.fields, "Filename": f"./{package.name}.deb"}
            link_or_copy(file, folder / fields["Filename"])
            listing.writelines([*(f"{name}: {value}\n" for name, value in fields.items()), "\n"])


def progress_in(output: str) -> str | None:
    """Return the latest progress in some output of the bundle's script."""
    percents = re.findall(r"^pmstatus:[^:]*(?::\D\w*)?:(\d+)\.", output, re.MULTILINE)
    return f"installing packages, {int(percents[-1]) // 5 * 5}%" if percents else None
