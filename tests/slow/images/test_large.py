"""Images of a real size."""

import asyncio
import re

from mmdebstrap import bootstrap
from runtimes.images.building import TOKEN_BASH, Image, file, layer, write_layout
from runtimes.images.opening import open_image

from keyvm.runtimes.images.bases import SUITE
from keyvm.runtimes.images.store import Recipe


def test_a_whole_debian(daemon, shared_shelf, registry, key):
    async def make(build):
        (await bootstrap(build, ["iputils-ping"], "--variant=minbase")).rename(build.output / "root.tar")

    built = asyncio.run(shared_shelf.get(Recipe("test-debian", SUITE, make), print))
    path = "/opt/venv/bin:/usr/sbin:/usr/bin"
    image = Image((built / "root.tar").read_bytes(), User="nobody", Env=[f"PATH={path}"])
    ws = open_image(daemon, key, registry.push("debian", image))
    assert ws.sh("id -un; echo $PATH").split() == ["nobody", path]
    assert ws.sh("stat -c '%a %U:%G' /usr/bin/chage /etc/shadow") == "2755 root:shadow\n640 root:shadow"
    assert ws.sh("dpkg --verify bash coreutils libc6 perl-base", user="root") == ""
    assert int(ws.sh("df --output=size -BG / | tr -dc 0-9")) >= 9


def test_more_files_than_a_disk_of_that_size_has_inodes(importer, tmp_path):
    files = (file(f"{number % 500}/{number}", b"x") for number in range(100_000))
    base = importer(write_layout(tmp_path / "layout", a=Image(layer(TOKEN_BASH, *files))))
    assert int(re.search(r"(\d+)/\d+ files", importer.examine(base, "e2fsck", "-fn"))[1]) > 100_000
