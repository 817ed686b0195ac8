import hashlib
import random
import uuid

import httpx
import pytest
from harness import refusal, wait_until

pytestmark = pytest.mark.contract


@pytest.fixture
def folder(ws):
    return ws.sh("mktemp -d")


def patch(ws, path, *edits, **fields):
    changes = [dict(zip(("old_text", "new_text", "replace_all"), edit, strict=False)) for edit in edits]
    return ws.request(
        "POST", "/files/patch", json={"path": path, **({"edits": changes} if edits else {}), **fields}
    )


def search(ws, path, pattern, **fields):
    return ws.json("POST", "/files/search", json={"path": path, "pattern": pattern, **fields})


@pytest.mark.parametrize(
    "size", [0, 20_000, (1 << 20) + 1, pytest.param(300_000_000, marks=pytest.mark.heavy)]
)
def test_writes_arrive_whole(ws, folder, size):
    content = random.Random(size).randbytes(min(size, 3_000_000)) * max(1, size // 3_000_000)
    written = ws.write(f"{folder}/data", content)
    assert (written["bytes_written"], written["revision"]) == (size, hashlib.sha256(content).hexdigest())
    assert ws.sh(f"md5sum <{folder}/data").split()[0] == hashlib.md5(content).hexdigest()
    assert ws.read(f"{folder}/data", offset=max(0, size - 20_000_000)) == content[-20_000_000:]
    ws.sh(f"rm {folder}/data")


def test_a_cut_upload_changes_nothing(ws, folder):
    def cut_short():
        yield bytes(2 << 20)
        raise httpx.WriteError("cut")

    ws.write(f"{folder}/file", b"before")
    with pytest.raises(httpx.WriteError):
        ws.write(f"{folder}/file", cut_short())
    wait_until(lambda: ws.sh(f"ls -A {folder}") == "file", "the draft to go")
    assert ws.read(f"{folder}/file") == b"before"


def test_a_full_disk_refuses_and_keeps_the_old_content(ws, folder):
    ws.sh(f"sudo mount -t tmpfs -o size=1M none {folder}")
    ws.write(f"{folder}/file", b"before")
    response = ws.request("PUT", "/files", params={"path": f"{folder}/file"}, content=bytes(3 << 20))
    assert refusal(response)[1] == "workspace_disk_full"
    assert ws.sh(f"ls -A {folder}; cat {folder}/file") == "file\nbefore"


def test_new_files_and_folders_belong_to_the_user(ws):
    info = ws.write("new folder/ü/x", b"", create_parents=True, mode="0750")["file"]
    assert (info["path"], info["uid"], info["gid"], info["mode"]) == (
        "/home/user/new folder/ü/x",
        1000,
        1000,
        "0750",
    )
    assert ws.sh("stat -c %U 'new folder' 'new folder/ü'").split() == ["user", "user"]


def test_rewriting_keeps_mode_owner_and_links(ws, folder):
    ws.sh(
        f"cd {folder}; echo a | tee real two; chmod 751 real; sudo chown 7:8 real"
        "; ln -s real link; ln two hard"
    )
    assert patch(ws, f"{folder}/link", ("a", "b")).is_success
    ws.write(f"{folder}/two", b"c")
    assert (
        ws.sh(f"cd {folder}; stat -c '%a %u %g' real; readlink link; sudo cat real hard")
        == "751 7 8\nreal\nb\nc"
    )


def test_a_repeated_append_appends_once(ws, folder):
    def append(content):
        params = {"path": f"{folder}/log", "append": True}
        return ws.request("PUT", "/files", params=params, content=content, headers=headers)

    ws.write(f"{folder}/log", b"a")
    headers = {"Idempotency-Key": uuid.uuid4().hex}
    assert append(b"b").json() == append(b"b").json()
    assert refusal(append(b"c"))[2] == "operation_id_reused"
    assert ws.sh(f"cat {folder}/log; ls -A {folder}") == "ablog"


def test_reads(ws, folder):
    ws.write(f"{folder}/f", b"0123456789")
    response = ws.request("GET", "/files", params={"path": f"{folder}/f", "offset": 2, "length": 3})
    assert (response.content, response.headers["x-file-size"]) == (b"234", "10")
    assert response.headers["x-file-revision"] == hashlib.sha256(b"0123456789").hexdigest()
    assert b"MemTotal" in ws.read("/proc/meminfo")
    ws.sh(f"mkfifo {folder}/pipe")
    for params, expected in [
        ({"path": f"{folder}/f", "offset": 11}, (416, "offset_past_end")),
        ({"path": f"{folder}/none"}, (404, "path_not_found")),
        ({"path": folder}, (409, "is_a_directory")),
        ({"path": f"{folder}/pipe"}, (409, "not_a_regular_file")),
        ({"path": "/dev/zero"}, (409, "not_a_regular_file")),
        ({"path": "a\0b"}, (422, None)),
    ]:
        assert refusal(ws.request("GET", "/files", params=params))[::2] == expected


def test_listing_is_sorted_limited_and_valid_utf8(ws, folder):
    ws.sh(rf"cd {folder}; mkdir a; ln -s nowhere b; touch $'c\377' d")
    listing = ws.json("GET", "/files/list", params={"path": folder, "limit": 3})
    names = [(entry["name"], entry["type"]) for entry in listing["entries"]]
    assert (names, listing["truncated"]) == (
        [("a", "directory"), ("b", "symlink"), ("c\ufffdFF", "file")],
        True,
    )


def test_delete(ws, folder):
    def delete(path, **params):
        return ws.request("DELETE", "/files", params={"path": path, **params})

    ws.sh(f"cd {folder}; mkdir d; touch d/f; ln -s d link")
    assert delete(f"{folder}/link/", recursive=True).status_code == 204
    assert refusal(delete(f"{folder}/d"))[2] == "directory_not_empty"
    assert delete(f"{folder}/d", recursive=True).status_code == 204
    assert refusal(delete(f"{folder}/d"))[0] == 404
    assert refusal(delete("/tmp/..", recursive=True))[0] == 422


@pytest.mark.parametrize(
    ("before", "edit", "after"),
    [
        (b"a\r\nb\r\nc\nd\r\n", ("a\nb", "a\nB"), b"a\r\nB\r\nc\nd\r\n"),
        (b"a\r\nb\r\n", ("a", "a\nnew"), b"a\r\nnew\r\nb\r\n"),
        (b"a\r\nb\r\n", ("\nb", "\nc"), b"a\r\nc\r\n"),
        (b"a\r\nb\r\n", ("\r\n", "\n", True), b"a\nb\n"),
        (b"\xef\xbb\xbfcaf\xe9 x", ("x", r"\1 $& \g<0>"), b"\xef\xbb\xbfcaf\xe9 \\1 $& \\g<0>"),
    ],
)
def test_an_edit_changes_only_what_was_asked(ws, folder, before, edit, after):
    ws.write(f"{folder}/f", before)
    assert patch(ws, f"{folder}/f", edit).json()["revision"] == hashlib.sha256(after).hexdigest()
    assert ws.read(f"{folder}/f") == after


def test_a_refused_patch_changes_nothing(ws, folder):
    path = f"{folder}/f"
    ws.write(path, b"aaa b")
    missing = patch(ws, path, ("b", "c"), ("zzz", ""))
    assert (refusal(missing)[2], missing.json()["error"]["details"]["index"]) == ("edit_not_found", 1)
    assert refusal(patch(ws, path, ("aa", "")))[2] == "edit_ambiguous"
    assert refusal(patch(ws, path, ("b", "c"), expected_revision="0" * 64))[2] == "revision_mismatch"
    assert refusal(patch(ws, path, content="x", expected_revision="absent"))[2] == "revision_mismatch"
    assert refusal(patch(ws, path, ("b", "c"), content="x"))[2] == "patch_invalid"
    assert refusal(patch(ws, path, ("a", "a" * 9000, True), ("a", "a" * 9000, True)))[0] == 413
    assert refusal(patch(ws, "/usr/bin/true", ("a", "b")))[2] == "edit_not_text"
    assert ws.read(path) == b"aaa b"


def test_search(ws, folder):
    ws.sh(
        rf"cd {folder}; mkdir -p .git src/deep; printf 'one\r\né -a.b\r\nthree\n' >src/deep/x.py; "
        r"echo -a.b | tee .git/x .hidden >z.txt; printf -- '-a.b\0' >binary; "
        "ln -s z.txt link; echo -aXb >other"
    )

    def names(pattern, **fields):
        return [
            match["path"].removeprefix(f"{folder}/")
            for match in search(ws, folder, pattern, **fields)["matches"]
        ]

    assert names("-a.b") == [".hidden", "src/deep/x.py", "z.txt"]
    assert names("^-A.B$", regex=True, case_insensitive=True, exclude=[".*"]) == ["other", "z.txt"]
    assert names("-a.b", include=["src"]) == names("-a.b", include=["*.py"]) == ["src/deep/x.py"]
    (match,) = search(ws, f"{folder}/src/deep/x.py", "-a", context_lines=1)["matches"]
    assert match | {"path": ""} == {
        "path": "", "line": 2, "column": 4, "text": "é -a.b", "before": ["one"], "after": ["three"],
    }  # fmt: skip
    assert search(ws, folder, "a", max_matches=2)["stop_reason"] == "max_matches"
    bad = ws.request("POST", "/files/search", json={"path": folder, "pattern": "(", "regex": True})
    assert refusal(bad)[::2] == (422, "invalid_pattern")
