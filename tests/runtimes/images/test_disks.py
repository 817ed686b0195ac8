"""What an import writes: the disk, read with e2fsprogs, and the defaults for commands."""

import struct
import subprocess
import tarfile

import pytest
from runtimes.images.building import (
    TOKEN_BASH,
    Image,
    entry,
    file,
    folder,
    gzipped,
    hard_link,
    layer,
    plain,
    symlink,
    write_layout,
)
from runtimes.images.registry import program

from keyvm.protocol import layers

ACCOUNTS = [
    file("etc/passwd", b"root:x:0:0::/root:/bin/bash\r\napp:x:1234:100::/home/app:/bin/bash\r\n"),
    file("etc/group", b"users:x:100:\nstaff:x:50:\n"),
]
NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13 | 1 << 7, 0, 0, 0)


@pytest.fixture
def layout(tmp_path):
    return lambda *entries, **config: write_layout(tmp_path / "layout", a=Image(layer(*entries), **config))


def test_the_disk_is_sound_and_has_every_kind_of_entry(importer, layout):
    capabilities = {"SCHILY.xattr.security.capability": NET_RAW.decode(errors="surrogateescape")}
    base = importer(
        layout(
            TOKEN_BASH,
            file("setuid", b"x", 0o4750, uid=100_000, gid=70_000, mtime=86400),
            hard_link("again", "setuid"),
            file("ping", b"x", pax_headers=capabilities),
            symlink("far", "f/" * 500),
            hard_link("far-again", "far"),
            entry("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
            entry("pipe", tarfile.FIFOTYPE),
            folder("closed", mode=0),
            file("closed/inside"),
            file("lost+found/kept", b"kept"),
            *(file(f"names/{name}") for name in ("\xe9", "e\u0301", "\udcff", "A", "a")),
        )
    )

    def ask(request):
        return " ".join(importer.examine(base, "debugfs", "-R", request).split())

    importer.examine(base, "e2fsck", "-fn")
    for expected in ("Mode: 04750", "User: 100000 Group: 70000", "Links: 2", "mtime: 0x00015180"):
        assert expected in ask("stat /again")
    assert NET_RAW.hex(" ") in ask("ea_list /ping")
    assert ask("cat /far-again") == "f/" * 500
    assert "01:03" in ask("stat /null")
    assert "Type: FIFO" in ask("stat /pipe")
    assert "Mode: 01777" in ask("stat /tmp")
    assert "inside" in ask("ls /closed")
    assert ask("cat /lost+found/kept") == "kept"
    assert {"\\xc3\\xa9", "e\\xcc\\x81", "\\xff", "A", "a"} <= set(ask("ls /names").split())


def test_the_disk_has_exact_times_and_holes_past_4_gib(importer, tmp_path):
    sparse, _ = file("sparse")
    sparse.size = 5 << 30
    holes = layers.encode_header(sparse, [(4608 << 20, 3)]) + b"far" + layers.padding(3)
    entries = []
    for number, time in enumerate(("1700000000.123456789", "4102444800.5", "-1.25")):
        name = f'd\udcff\n/"<{number}>'
        entries += [file(name, pax_headers={"mtime": time}), hard_link(str(number), name)]
    base = importer(write_layout(tmp_path / "layout", a=Image(holes + layer(TOKEN_BASH, *entries))))

    def ask(request):
        return " ".join(importer.examine(base, "debugfs", "-R", request).split())

    importer.examine(base, "e2fsck", "-fn")
    # The second number is four times the nanoseconds, plus the overflows of the first.
    for number, expected in enumerate(("6553f100:1d6f3454", "f4865700:77359401", "fffffffe:b2d05e00")):
        assert f"mtime: 0x{expected}" in ask(f"stat /{number}")
    for expected in (f"Size: {5 << 30}", "Blockcount: 8 ", f"({(4608 << 20) // 4096}):"):
        assert expected in ask("stat /sparse")
    assert (base.folder / "root.tar").stat().st_size < 1 << 20


def test_no_entry_is_written_outside_the_root(importer, layout, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").write_text("the host's")
    reference = layout(
        TOKEN_BASH,
        symlink("door", str(outside)),
        file("door/through-link", b"1"),
        file("door/.wh.kept"),
        file(f"{outside}/absolute", b"2"),
        file(f"{'../' * 20}{outside}/climbing", b"3"),
    )
    found = [importer.read(reference, outside / name) for name in ("through-link", "absolute", "climbing")]
    assert found == ["1", "2", "3"]
    assert importer.refusal(layout(TOKEN_BASH, hard_link("a", f"{outside}/kept"))).reason == "image_damaged"
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("kept", "the host's")]


def test_layers_may_be_plain_gzip_or_zstd_and_may_repeat(importer, tools, tmp_path):
    def zstd(content):
        return "+zstd", subprocess.check_output([*program(tools, "zstd"), "-c"], input=content)

    first, second = layer(file("version", b"first")), layer(file("version", b"second"))
    image = Image(layer(TOKEN_BASH), first, second, first, packers=[plain, zstd, gzipped, zstd])
    assert importer.read(write_layout(tmp_path / "layout", a=image)) == "first"


@pytest.mark.parametrize(
    ("user", "expected"), [("", "0"), ("app:staff", "app:50"), ("1234", "1234"), ("4321", "4321:0")]
)
def test_user_reads_as_in_docker(importer, layout, user, expected):
    assert importer(layout(TOKEN_BASH, *ACCOUNTS, User=user)).defaults["user"] == expected


def test_a_bash_off_the_path_is_put_on_it(importer, layout):
    reference = layout(file("usr/local/bin/bash", b"#!", 0o755), Env=["PATH=/app", "A=b=c", "broken"])
    env = {"PATH": "/app:/usr/local/bin", "A": "b=c", "SHELL": "/usr/local/bin/bash"}
    assert importer(reference).defaults == {"user": "0:0", "cwd": "/", "env": env, "owner": [0, 0]}


@pytest.mark.parametrize(
    ("entries", "config", "reason"),
    [
        ([symlink("bin/bash", "/usr/bin/bash")], {}, "image_has_no_bash"),
        ([file("bin/bash")], {}, "image_has_no_bash"),
        ([TOKEN_BASH, *ACCOUNTS], {"User": "nobody"}, "image_user_unknown"),
        ([TOKEN_BASH, *ACCOUNTS], {"User": "app:wheel"}, "image_user_unknown"),
        ([TOKEN_BASH], {"WorkingDir": "/bin/bash"}, "image_damaged"),
        ([TOKEN_BASH], {"Env": ["A=" + "a" * 100_000]}, "image_too_large"),
        ([TOKEN_BASH], {"Env": ["A=\0"]}, "image_unsupported"),
    ],
)
def test_an_image_that_cannot_run_commands_is_refused(importer, layout, entries, config, reason):
    assert importer.refusal(layout(*entries, **config)).reason == reason
