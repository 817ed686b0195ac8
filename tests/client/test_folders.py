"""A guest's archive cannot make a download write outside its target."""

import io
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from client.support import refused
from hypothesis import given
from hypothesis import strategies as st

from keyvm import KeyvmError
from keyvm.client import folders

FILE, FOLDER, LINK, HARD = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def unpack(target, entries, mode=0o755, **headers):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, kind, link in entries:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode, member.size = kind, link, mode, int(kind == FILE)
            member.pax_headers = headers
            archive.addfile(member, io.BytesIO(b"x"))
    data.seek(0)
    folders.unpack(lambda: data.read(1 << 16), target, lambda _: None)


def state_of(folder):
    return {path: (path.stat().st_ctime_ns, path.stat().st_nlink) for path in (folder, *folder.iterdir())}


names = st.sampled_from(
    ["a", "a/b", "a/secret", "b", ".", "..", "../outside", "../outside/secret", "OUTSIDE", "OUTSIDE/secret"]
)
archives = st.lists(
    st.tuples(names, st.sampled_from([FILE, FOLDER, LINK, HARD, tarfile.FIFOTYPE]), names), max_size=5
)


@given(st.lists(archives, min_size=1, max_size=3))
def test_no_series_of_downloads_touches_anything_outside(downloads):
    with tempfile.TemporaryDirectory() as scratch:
        (outside := Path(scratch, "outside")).mkdir()
        (outside / "secret").touch()
        before = state_of(outside)
        for entries in downloads:
            placed = [
                (name.replace("OUTSIDE", str(outside)), kind, link.replace("OUTSIDE", str(outside)))
                for name, kind, link in entries
            ]
            try:
                unpack(Path(scratch, "target"), [(".", FOLDER, ""), *placed])
            except KeyvmError as error:
                reason = error.reason
                assert reason == "unsafe_archive"
        assert (state_of(outside), sorted(os.listdir(scratch))) == (before, ["outside", "target"])


@pytest.mark.parametrize(
    "later", [("a/secret", FILE, ""), ("a", FOLDER, ""), ("b", HARD, "a/secret"), ("b", HARD, "a")]
)
def test_a_link_that_an_earlier_download_has_left_is_not_followed(tmp_path, later):
    (tmp_path / "secret").write_text("kept")
    unpack(tmp_path / "target", [(".", FOLDER, ""), ("a", LINK, str(tmp_path))])
    with refused("unsafe_archive"):
        unpack(tmp_path / "target", [later])
    assert ((tmp_path / "secret").read_text(), (tmp_path / "secret").stat().st_nlink) == ("kept", 1)


def test_setuid_is_dropped_and_a_huge_header_refused(tmp_path):
    unpack(tmp_path, [("program", FILE, "")], mode=0o6755)
    assert (tmp_path / "program").stat().st_mode & 0o7777 == 0o755
    with refused("unsafe_archive"):
        unpack(tmp_path, [("other", FILE, "")], comment="x" * (4 << 20))
