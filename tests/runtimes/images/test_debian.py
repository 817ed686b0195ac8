"""Fetching Debian's packages, from a mirror on loopback that has a key of its own."""

import asyncio
import email.utils
import hashlib
import http.server
import io
import lzma
import os
import subprocess
import tarfile
import time

import pysequoia
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resources.egress.servers import serving

from keyvm import KeyvmError
from keyvm.features.gc.roots import replaced_images
from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.images.bases import PACKAGE_VERSIONS, SUITE
from keyvm.runtimes.images.debian import mirror as mirror_module
from keyvm.runtimes.images.debian.index import Index
from keyvm.runtimes.images.debian.recipes import debian_recipe
from keyvm.runtimes.images.debian.unpack import unpack_packages
from keyvm.runtimes.images.debian.update import UpdatingStore, days_since_update
from keyvm.runtimes.images.debian.versions import compare
from keyvm.runtimes.images.store import ImageStore, edition_of

KEY = pysequoia.Tsk.generate("Archive")
RECIPE = debian_recipe("greeter", ["hello"], lambda build: unpack_packages(build, ["hello"], build.output))
RELEASE = f"/debian/dists/{SUITE}/InRelease"
LIST = f"main/binary-{this_architecture().debian}/Packages.xz"


def package(text):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:xz") as archive:
        entry = tarfile.TarInfo("./greeting")
        entry.size = len(text)
        entry.mode = 0o4755
        archive.addfile(entry, io.BytesIO(text.encode()))
    members = {"debian-binary": b"2.0\n", "control.tar": b"odd", "data.tar.xz": data.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:48}{len(content):<10}`\n".encode() + content + b"\n" * (len(content) % 2)
        for name, content in members.items()
    )


class Files(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        content = self.server.files.get(self.path)
        self.send_response(self.server.statuses.pop() if self.server.statuses else 200 if content else 404)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content or b"")


def publish(server, version, suite=SUITE, key=KEY, **fields):
    root = "/debian-security" if suite.endswith("security") else "/debian"
    deb = server.files[f"{root}/hello_{version}.deb"] = package(version)
    listing = lzma.compress(
        f"Package: hello\nVersion: {version}\nFilename: hello_{version}.deb\n"
        f"Size: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n".encode()
    )
    server.files[f"{root}/dists/{suite}/{LIST}"] = listing
    release = "".join(f"{name}: {value}\n" for name, value in ({"Codename": suite} | fields).items())
    release += f"SHA256:\n {hashlib.sha256(listing).hexdigest()} {len(listing)} {LIST}\n"
    signed = pysequoia.sign(key.signer(), release.encode(), mode=pysequoia.SignatureMode.CLEAR)
    server.files[f"{root}/dists/{suite}/InRelease"] = signed


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    (tmp_path / "keys.asc").write_text(str(KEY.extract_certificate()))
    monkeypatch.setattr(mirror_module, "_KEYS", tmp_path / "keys.asc")
    with serving(Files) as server:
        server.files = {}
        server.statuses = []
        monkeypatch.setenv("KEYVM_DEBIAN_MIRROR", f"http://user:hush@127.0.0.1:{server.port}/debian/")
        publish(server, "1.9")
        yield server


@pytest.fixture
def store(tmp_path):
    return ImageStore(tmp_path / "images", tmp_path / "cache")


def greeting(store):
    return asyncio.run(store.get(RECIPE, lambda _: None)) / "greeting"


@pytest.mark.parametrize(("fixed", "taken"), [("1.10", "1.10"), ("1.9~rc1", "1.9")])
def test_the_newest_version_of_any_suite_is_unpacked(mirror, store, fixed, taken):
    publish(mirror, fixed, f"{SUITE}-security")
    mirror.statuses = [503]
    assert greeting(store).read_text() == taken
    assert greeting(store).stat().st_mode & 0o7777 == 0o755


def flip(server, path):
    server.files[path] = server.files[path][:-1] + bytes([server.files[path][-1] ^ 1])


FAULTS = {
    "a changed package": (lambda one: flip(one, "/debian/hello_1.9.deb"), "mirror_not_verified"),
    "a changed list": (lambda one: flip(one, f"/debian/dists/{SUITE}/{LIST}"), "mirror_not_verified"),
    "a stranger's key": (
        lambda one: publish(one, "2", key=pysequoia.Tsk.generate("Other")),
        "mirror_not_verified",
    ),
    "a sign-in page": (lambda one: one.files.update({RELEASE: b"<html>"}), "mirror_not_verified"),
    "another suite": (lambda one: publish(one, "2", Codename="buzz"), "mirror_not_verified"),
    "an expired release": (
        lambda one: publish(one, "2", **{"Valid-Until": email.utils.formatdate(1e9, usegmt=True)}),
        "mirror_out_of_date",
    ),
    "no suite": (lambda one: one.files.clear(), "mirror_lacks_file"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_unpacked_that_debian_has_not_signed(mirror, store, tmp_path, fault):
    spoil, reason = FAULTS[fault]
    spoil(mirror)
    with pytest.raises(KeyvmError) as refusal:
        greeting(store)
    assert refusal.value.reason == reason
    assert "hush" not in str(refusal.value)
    assert not list(tmp_path.rglob("greeting"))


def test_an_update_takes_effect_at_its_commit_and_resets_the_age(mirror, store, tmp_path):
    async def updating():
        async with mirror_module.open_mirror(store.downloads, lambda _: None) as opened:
            return UpdatingStore(tmp_path / "images", tmp_path / "cache", (await opened.read_index())[0])

    old = greeting(store)
    os.utime(old.with_name(PACKAGE_VERSIONS), (0, time.time() - 40.5 * 86_400))
    assert days_since_update(store) == 40
    assert greeting(unchanged := asyncio.run(updating())) == old
    assert (unchanged.commit(), days_since_update(store), edition_of(tmp_path / "images")) == ({}, 0, "")

    publish(mirror, "1.10", f"{SUITE}-security")
    assert greeting(update := asyncio.run(updating())).read_text() == "1.10"
    assert greeting(store) == old
    assert not replaced_images(store.folder)
    assert update.commit() == {"greeter": ["hello"]}
    assert edition_of(tmp_path / "images")
    for one in (store, ImageStore(tmp_path / "another home", tmp_path / "cache")):
        assert greeting(one).read_text() == "1.10"
    assert old.read_text() == "1.9"
    assert replaced_images(store.folder) == {old.parent.name}


def test_dependencies_are_met_by_version_by_provider_and_by_what_is_there():
    packages = {
        "app": "Pre-Depends: libc:any (>= 2)\nDepends: mail, awk | gawk, old (<< 1) | new, abi (= 3)",
        "libc": "Depends: gawk",
        "exim": "Provides: mail\nPriority: standard",
        "courier": "Provides: mail, abi (= 2)\nPriority: optional",
        "runtime": "Provides: abi (= 3)",
        "mawk": "Provides: awk",
        "gawk": "Depends: libc",
        "old": "Section: misc",
        "new": "Section: misc",
    }
    text = "\n\n".join(f"Package: {name}\nVersion: 2\n{more}" for name, more in packages.items())
    index = Index([("", text.encode())])
    certain = {"app", "libc", "gawk", "new", "runtime"}
    assert {one.name for one in index.closure(["app"])} == certain | {"exim"}
    assert {one.name for one in index.closure(["app"], ["courier"])} == certain | {"courier"}
    with pytest.raises(KeyvmError, match="absent"):
        index.closure(["absent"])


VERSIONS = st.from_regex(r"([12]:)?[01][0-2a~+.]{0,4}(-[0-2a~+.]{1,3})?", fullmatch=True)


@given(VERSIONS, VERSIONS)
@settings(max_examples=300)
def test_versions_are_ordered_as_dpkg_orders_them(first, second):
    relation = ["eq", "gt", "lt"][compare(first, second)]
    assert subprocess.run(["dpkg", "--compare-versions", first, relation, second]).returncode == 0
