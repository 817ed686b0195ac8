"""A host that has none of Debian's tools, from set-up through an update to removal."""

import asyncio
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from client.support import KEYVM
from harness import Counter
from mmdebstrap import bootstrap
from namespaces import unshare

from keyvm.common.home import cache_folder
from keyvm.resources.templates.builtin import SOFTWARE
from keyvm.runtimes.host.requirements import SUBORDINATE_IDS
from keyvm.runtimes.images.archives import write_docker_archive
from keyvm.runtimes.images.bases import ARCHIVE, PACKAGE_VERSIONS
from keyvm.runtimes.images.linux import LinuxImages
from keyvm.runtimes.images.store import Build, ImageStore

pytestmark = pytest.mark.timeout(1800)
# Besides Python and what keyvm asks for, this is the shell and coreutils of any Linux.
PROGRAMS = ["bwrap", "newuidmap", "newgidmap", "nsenter", "sh", "rm", "du", "env", "cp", "sync", "true"]
DEBIANS_OWN = [
    "/etc/apt",
    "/etc/dpkg",
    "/etc/containers",
    "/usr/lib/apt",
    "/usr/share/keyrings",
    "/var/lib",
    "/usr/sbin",
]
STORY = """
for program in apt-get dpkg mmdebstrap gpgv perl tar skopeo; do ! command -v $program || exit 9; done
keyvm setup
keyvm ws open first
keyvm ws exec first 'python -c "print(6 * 7)"; node -p "6 * 7"'
keyvm ws open second --image docker-archive:$1
keyvm ws exec second 'echo from an image'
keyvm uninstall --yes
"""


def test_a_host_without_apt_needs_only_python_bubblewrap_and_newuidmap(tmp_path):
    base = asyncio.run(
        LinuxImages(ImageStore(tmp_path / "ours", cache_folder())).template(SOFTWARE["minimal"], print)
    )
    write_docker_archive(base.folder / ARCHIVE, tmp_path / "image.tar")
    (programs := tmp_path / "bin").mkdir()
    for program in (*map(shutil.which, PROGRAMS), Path(sys.executable).resolve()):
        shutil.copy(program, programs)
    (programs / "python3").symlink_to(Path(sys.executable).resolve().name)
    (tmp_path / "ids").write_text(f"root:1:{SUBORDINATE_IDS}\n")
    mounts = [f"mount -t tmpfs none {folder}" for folder in DEBIANS_OWN if os.path.exists(folder)]
    mounts += [f"mount --bind {tmp_path}/ids /etc/{table}" for table in ("subuid", "subgid")]
    mounts.append(f"mount --bind {programs} /usr/bin; hash -r")
    script = "\n".join([*mounts, f'keyvm() {{ {shlex.join(KEYVM)} "$@"; }}', "trap 'keyvm stop' EXIT", STORY])
    (home := tmp_path / "user").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("KEYVM_")}
    env |= {"HOME": str(home), "PATH": "/usr/bin", "KEYVM_RUNTIME": "gvisor"}
    # It keeps the host's network, for the mirror.
    command = [
        *(word for word in unshare() if word != "--net"),
        "sh",
        "-ec",
        script,
        "-",
        tmp_path / "image.tar",
    ]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    assert "42\n42\n" in done.stdout
    assert "from an image" in done.stdout
    assert not [path for path in home.rglob("*") if "keyvm" in path.name]


def test_a_template_has_the_files_owners_and_modes_that_debians_own_tool_gives(tmp_path):
    def entries(archive):
        with tarfile.open(archive) as members:
            return {one.name: (one.mode, one.uid, one.gid, one.issym()) for one in members}

    software = SOFTWARE["minimal"]
    base = asyncio.run(LinuxImages(ImageStore(tmp_path, cache_folder())).template(software, print))
    ours = entries(base.folder / ARCHIVE)
    theirs = entries(
        asyncio.run(bootstrap(Build(tmp_path, tmp_path, print, tmp_path), software.apt, "--variant=minbase"))
    )
    left_out = (
        "./dev/",
        "./run/",
        "./usr/share/man/",
        "./usr/share/locale/",
        "./var/log/",
        "./var/cache/",
        "./var/lib/apt/",
    )
    expected = {
        name: one
        for name, one in theirs.items()
        if not name.startswith(left_out) and not name.endswith(("-old", "-", ".gz", ".lock"))
    }
    differing = {name: (one, ours.get(name)) for name, one in expected.items() if ours.get(name) != one}
    assert set(differing) <= {"./etc/hostname", "./etc/resolv.conf", "./var/lib/dpkg/arch"}, str(differing)


def _pretend_old(cache, name, package):
    """Gives the cache's image of this name an earlier version of a package."""
    images = cache / "images/v1"
    for reference in images.glob(f"{name}-*.ref"):
        if (record := images / reference.read_text() / PACKAGE_VERSIONS).exists():
            versions = json.loads(record.read_text()) | {package: "0"}
            record.unlink()
            record.write_text(json.dumps(versions))
            os.utime(record, (0, 0))
            reference.write_text(record.parent.rename(f"{record.parent}0").name)


def test_an_update_reaches_new_workspaces_at_once_and_others_at_their_upgrade(new_daemon, tmp_path):
    def keyvm(*arguments):
        return subprocess.check_output([*KEYVM, *arguments], env=daemon.env, text=True)

    def blueprint(workspace):
        return json.loads((workspace.folder / "machine.json").read_text())["blueprint"]

    (images := tmp_path / "cache/images/v1").mkdir(parents=True)
    wanted = [
        path
        for name in ("tools", "interpreter", "minimal")
        for path in cache_folder().glob(f"images/v1/{name}-*")
    ]
    subprocess.run(["cp", "-a", "--reflink=auto", *wanted, images], check=True)
    _pretend_old(tmp_path / "cache", "tools", "runsc")
    _pretend_old(tmp_path / "cache", "minimal", "libc6")
    daemon = new_daemon(KEYVM_CACHE=tmp_path / "cache", KEYVM_RUNTIME="gvisor")
    old = daemon.open()
    counter = Counter(old)
    before = blueprint(old)
    assert "Fix: keyvm update" in keyvm("doctor")

    said = keyvm("update")
    assert "tools: " in said
    assert "libc6" in said
    assert "0 days ago" in keyvm("doctor")
    new = daemon.open()
    assert {name for name in ("tools", "base") if blueprint(new)[name] != before[name]} == {"tools", "base"}
    assert (bool(old.view()["upgrade_available"]), new.view()["upgrade_available"]) == (True, None)
    keyvm("prune")
    old.suspend()
    assert old.resume()["memory_restored"]
    assert counter.next() == 1

    old.result("/upgrade")
    assert (blueprint(old)["tools"], old.sh("ls /tmp/counter.py")) == (
        blueprint(new)["tools"],
        "/tmp/counter.py",
    )
    daemon.finish(old.request("DELETE"))
    keyvm("prune")
    assert not [name for name in ("tools", "base") if (daemon.home / "images/v1" / before[name]).exists()]
    assert new.sh("echo ok") == "ok"
    assert keyvm("update") == "Nothing has changed.\n"
