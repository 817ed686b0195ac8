"""The flattener, against a model that is a dictionary of paths, and on what the model leaves out."""

import io
import posixpath
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runtimes.images.building import entry, file, folder, hard_link, layer, symlink

from keyvm.common.errors import KeyvmError
from keyvm.protocol.layers import IS_DELETION, encode_header, runs_of
from keyvm.runtimes.images.oci import limits
from keyvm.runtimes.images.oci.flatten import Flattener

FOLDER = ("folder", 0)


def flattened(*layers, from_guests=False):
    """Each path's kind and content, or owner for a folder; and the groups of names that share a file."""
    flattener, output = Flattener(io.BytesIO(), from_guests=from_guests), io.BytesIO()
    for one in layers:
        flattener.add_layer(io.BytesIO(one))
    count = flattener.write(output)
    found, groups = {}, {}
    with tarfile.open(fileobj=io.BytesIO(output.getvalue()), encoding="utf-8") as archive:
        for member in archive:
            parent, _, name = member.name.rpartition("/")
            # mke2fs needs this order, and would follow nothing else.
            assert not parent or found[parent][0] == "folder"
            assert name not in ("", ".", "..")
            assert member.name not in found
            if member.islnk():
                found[member.name] = found[member.linkname]
                groups.setdefault(member.linkname, {member.linkname}).add(member.name)
            elif member.isreg():
                found[member.name] = "file", archive.extractfile(member).read()
            else:
                found[member.name] = ("folder", member.uid) if member.isdir() else ("link", member.linkname)
    assert count == len(found)
    return found, {frozenset(group) for group in groups.values()}


class RefusedError(Exception):
    pass


class Model:
    """Maps absolute paths to (kind, content, identity). It is slow, and plain to read."""

    def __init__(self):
        self.paths, self.fresh = {}, set()

    def remove(self, path, keep=()):
        doomed = {one for one in self.paths if f"{one}/".startswith(f"{path}/")} - set(keep)
        self.paths = {one: value for one, value in self.paths.items() if one not in doomed}

    def enter(self, path, create):
        """The real path of a folder, or None."""
        here, pending, links = "", path.split("/"), 0
        while pending:
            name = pending.pop(0)
            if name in ("", ".."):
                here = here.rpartition("/")[0] if name else here
                continue
            kind, target, _ = self.paths.get(f"{here}/{name}", (None, None, None))
            if kind == "link":
                if (links := links + 1) > 40:
                    if create:
                        raise RefusedError
                    return None
                here, pending = "" if target.startswith("/") else here, target.split("/") + pending
                continue
            here += f"/{name}"
            if kind != "folder" and not create:
                return None
            if kind != "folder":
                self.paths[here] = (*FOLDER, None)
            if create:
                self.fresh.add(here)
        return here

    def apply(self, kind, path, argument, number):
        parent, name = posixpath.split(posixpath.normpath(f"/{path.lstrip('/')}"))
        if kind in ("whiteout", "opaque"):
            if (real := self.enter(parent, create=False)) is not None:
                self.remove(f"{real}/{name}" if kind == "whiteout" else real, keep={*self.fresh, real})
            return
        value = kind, {"file": b"%d" % number, "folder": number}.get(kind, argument), number
        if kind == "hard":
            above, target = posixpath.split(posixpath.normpath(f"/{argument.lstrip('/')}"))
            value = self.paths.get(f"{self.enter(above, create=False)}/{target}", FOLDER)
            if value[0] == "folder":
                raise RefusedError
        real = f"{self.enter(parent, create=True)}/{name}"
        if not (kind == "folder" and self.paths.get(real, "?")[0] == "folder"):
            self.remove(real)
        self.paths[real] = value
        self.fresh.add(real)

    def result(self):
        groups = {}
        for path, (kind, _, identity) in self.paths.items():
            if kind != "folder":
                groups.setdefault(identity, set()).add(path[1:])
        found = {path[1:]: value[:2] for path, value in self.paths.items()}
        return found, {frozenset(group) for group in groups.values() if len(group) > 1}


def as_entry(kind, path, argument, number):
    parent, slash, name = path.rpartition("/")
    return {
        "file": file(path, b"%d" % number),
        "folder": folder(path, uid=number),
        "link": symlink(path, argument),
        "hard": hard_link(path, argument),
        "whiteout": file(f"{parent}{slash}.wh.{name}"),
        "opaque": file(f"{parent}{slash}.wh..wh..opq"),
    }[kind]


paths = st.builds(
    lambda start, middle, name: start + "/".join([*middle, name]),
    st.sampled_from(["", "", "/"]),
    st.lists(st.sampled_from(["a", "a", "b", "b", ".."]), max_size=2),
    st.sampled_from(["a", "b", "\udcff"]),
)
kinds = st.sampled_from(["file", "file", "folder", "link", "hard", "hard", "whiteout", "opaque"])
layer_lists = st.lists(
    st.lists(st.tuples(kinds, paths, paths), min_size=2, max_size=10), min_size=1, max_size=4
)


@settings(max_examples=400)
@given(layer_lists)
def test_flattening_agrees_with_the_model(plans):
    model, layers, number = Model(), [], 0
    for plan in plans:
        model.fresh, entries = set(), []
        for step in plan:
            number += 1
            before = dict(model.paths), set(model.fresh)
            try:
                model.apply(*step, number)
                entries.append(as_entry(*step, number))
            except RefusedError:
                model.paths, model.fresh = before
                with pytest.raises(KeyvmError, match="damaged"):
                    flattened(*layers, layer(*entries, as_entry(*step, number)))
        layers.append(layer(*entries))
    assert flattened(*layers) == model.result()


def test_hard_links_keep_their_content_when_the_first_name_changes():
    lower = layer(file("a", b"old"), hard_link("b", "a"), hard_link("c", "./a"))
    survivors = {"b": ("file", b"old"), "c": ("file", b"old")}
    assert flattened(lower, layer(file(".wh.a"))) == (survivors, {frozenset("bc")})
    assert flattened(lower, layer(file("a", b"new"))) == (
        survivors | {"a": ("file", b"new")},
        {frozenset("bc")},
    )


def test_an_opaque_folder_keeps_its_own_layer_whatever_the_order():
    lower = layer(file("d/old"), file("d/sub/old"), file("beside"))
    entries = [file("d/sub/new"), file("d/.wh..wh..opq")]
    for upper in (entries, entries[::-1]):
        assert set(flattened(lower, layer(*upper))[0]) == {"beside", "d", "d/sub", "d/sub/new"}


def test_in_a_guests_layer_only_a_marked_entry_deletes():
    names = ["a", "b", ".wh.a", ".wh..wh..opq", ".wh.folder/inside", ".wh..opq"]
    deletions = [file(f".wh.{name}", pax_headers={IS_DELETION: "1"}) for name in ("b", ".wh..opq")]
    found, _ = flattened(layer(*map(file, names)), layer(*deletions), from_guests=True)
    assert set(found) == {"a", ".wh.a", ".wh..wh..opq", ".wh.folder", ".wh.folder/inside"}


def sparse(size, *runs):
    header, _ = file("sparse")
    header.size = size
    return encode_header(header, runs)


def test_a_sparse_file_keeps_its_content_and_what_follows_it():
    content = sparse(9, (2, 1), (5, 2)) + b"abc".ljust(512, b"\0") + layer(file("next", b"n"))
    assert flattened(content)[0] == {"sparse": ("file", b"\0\0a\0\0bc\0\0"), "next": ("file", b"n")}


def test_the_entry_after_a_sparse_file_of_over_8_gib_is_found(tmp_path):
    with (tmp_path / "layer").open("w+b") as stored:
        stored.write(sparse(20 << 30, (1 << 30, 9 << 30)))
        stored.seek(9 << 30, io.SEEK_CUR)
        stored.write(layer(file("next")))
        stored.seek(0)
        with tarfile.open(fileobj=stored) as archive:
            assert runs_of(archive, archive.next()) == [(1 << 30, 9 << 30)]
            assert archive.next().name == "next"


def test_names_and_links_stay_inside_the_root():
    links = layer(symlink("up", "../../.."), symlink("absolute", "/etc"))
    found, _ = flattened(links, layer(file("up/a"), file("absolute/b"), file("../../c"), file("/d")))
    assert set(found) == {"up", "absolute", "a", "etc", "etc/b", "c", "d"}


def test_empty_layers_and_old_formats_are_read():
    name = "long" * 50
    old = layer(file(name, b"1"), format=tarfile.GNU_FORMAT)
    assert flattened(b"", layer(), old, old[:2048])[0] == {name: ("file", b"1")}


def test_depth_and_repeated_whiteouts_are_no_obstacle():
    deep = layer(file("/".join("d" * 2000)), *(file(f"d/{number}") for number in range(3000)))
    assert len(flattened(deep)[0]) == 5000
    upper = layer(*(file(f"d/new{number}") for number in range(3000)), *[file(".wh.d")] * 3000)
    assert len(flattened(deep, upper)[0]) == 3001


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"not a tar file" * 100, id="noise"),
        pytest.param(layer(file("a"))[:512] + b"x" * 512, id="broken header"),
        pytest.param(layer(file("a", bytes(5000)))[:2000], id="cut content"),
        pytest.param(layer(file("n" * 256)), id="long name"),
        pytest.param(layer(symlink("a", "d/" * 2000), file("a/" + "e/" * 100)), id="long path"),
        pytest.param(layer(symlink("a", "")), id="empty link"),
        pytest.param(layer(symlink("a", "a"), file("a/b")), id="loop"),
        pytest.param(layer(file("a", uid=2**32)), id="owner"),
        pytest.param(layer(entry("a", tarfile.CHRTYPE, devmajor=5000)), id="device"),
        pytest.param(layer(entry("a", b"Z")), id="type"),
        pytest.param(sparse(9, (2, 3), (4, 1)) + bytes(2048), id="overlapping parts"),
        pytest.param(sparse(9, (8, 2)) + bytes(2048), id="part past the end"),
        pytest.param(layer(file("a", pax_headers={"mtime": "nan"})), id="time"),
    ],
)
def test_a_malformed_layer_is_refused(content):
    with pytest.raises(KeyvmError) as caught:
        flattened(content)
    assert caught.value.reason == "image_damaged"


def test_size_and_count_are_limited(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 3)
    monkeypatch.setattr(limits, "MAX_BYTES", 10)
    assert len(flattened(layer(file("a/b/c", bytes(10))))[0]) == 3
    for layers in ([layer(file("a/b/c/d"))], [layer(file("a", bytes(6)))] * 2, [sparse(1 << 50)]):
        with pytest.raises(KeyvmError) as caught:
            flattened(*layers)
        assert caught.value.reason == "image_too_large"
