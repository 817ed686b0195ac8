import asyncio
import subprocess

import psutil
import pytest
from runtimes.images.registry import Registry, Relay
from runtimes.images.systems import UNPACKED_PACKAGES

from keyvm.common.errors import KeyvmError
from keyvm.common.home import cache_folder
from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.images.disks import ROOT_DISK, root_disk_recipe
from keyvm.runtimes.images.oci.importer import import_image
from keyvm.runtimes.images.store import ImageStore
from keyvm.runtimes.images.tools import tools_recipe


@pytest.fixture(scope="session")
def shared_shelf(tmp_path_factory):
    return ImageStore(tmp_path_factory.mktemp("shelf"), cache_folder())


@pytest.fixture(scope="session")
def tools(shared_shelf):
    return asyncio.run(shared_shelf.get(tools_recipe(), print))


@pytest.fixture(scope="session")
def debian(shared_shelf):
    return asyncio.run(shared_shelf.get(UNPACKED_PACKAGES, print))


@pytest.fixture(scope="module")
def registry(debian, tmp_path_factory):
    with Registry(debian, tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def relay(registry):
    with Relay(registry) as relay:
        yield relay


class Importer:
    """Imports as the daemon does, onto a shelf of its own, and boots nothing."""

    def __init__(self, tools, home, cache):
        self.tools, self.home, self.cache, self.steps = tools, home, cache, []
        self.shelf = ImageStore(home, cache)

    async def start(self, reference):
        return await import_image(self.shelf, self.tools, ["skopeo"], reference, self.steps.append)

    def __call__(self, reference):
        return asyncio.run(self.start(reference))

    def contents(self):
        paths = (path for root in (self.home, self.cache) for path in root.rglob("*"))
        return {path for path in paths if path.suffix != ".lock" and path.name not in ("images", "v1")}

    def refusal(self, reference):
        """Which must name a next step and leave nothing behind."""
        before = self.contents()
        with pytest.raises(KeyvmError) as caught:
            self(reference)
        assert caught.value.hint
        assert self.contents() == before
        return caught.value

    def examine(self, base, *argv):
        disk = asyncio.run(self.shelf.get(root_disk_recipe(self.tools, base.folder), print))
        command = [*jail_command(self.tools, readable={"/disk": disk / ROOT_DISK}), "--", *argv]
        return subprocess.run([*command, "/disk"], capture_output=True, check=True, text=True).stdout

    def read(self, reference, path="/version"):
        return self.examine(self(reference), "debugfs", "-R", f"cat {path}")


@pytest.fixture
def importer(tools, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    importer = Importer(tools, tmp_path / "home", tmp_path / "cache")
    yield importer
    assert not [path for path in importer.contents() if "building" in path.name or path.suffix == ".draft"]
    assert not [child for child in psutil.Process().children() if child.name() == "skopeo"]
