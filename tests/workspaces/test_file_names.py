"""A path addresses the one file that it was listed for, and a delete stops at mount points."""

import hashlib

import pytest
from client.support import refused
from harness import refusal

pytestmark = pytest.mark.contract
# A lossy decoder shows the first three alike, and the fourth is how the first is spelled.
NAMES = [b"caf\xe9", b"caf\xe8", "caf\ufffd".encode(), "caf\ufffdE9".encode()]
SPELLED = ["caf\ufffdE9", "caf\ufffdE8", "caf\ufffd", "caf\ufffdEF\ufffdBF\ufffdBDE9"]
FOLDER = "/home/user/d\ufffdFF"
MAKE = r"mkdir $'d\xff'; cd $'d\xff'; " + "; ".join(
    f"printf 'file {number}' >$'{str(name)[2:-1]}'" for number, name in enumerate(NAMES)
)


def delete(workspace, path, **params):
    return workspace.request("DELETE", "/files", params={"path": path, **params})


def check_names(workspace):
    def listed():
        entries = workspace.json("GET", "/files/list", params={"path": FOLDER})["entries"]
        return {entry["name"]: workspace.read(entry["path"]).decode() for entry in entries}

    expected = {name: f"file {number}" for number, name in enumerate(SPELLED)}
    assert listed() == expected
    matches = workspace.json("POST", "/files/search", json={"path": FOLDER, "pattern": "file"})["matches"]
    assert {match["path"].removeprefix(f"{FOLDER}/"): match["text"] for match in matches} == expected

    edit = {"path": f"{FOLDER}/{SPELLED[0]}", "edits": [{"old_text": "file 0", "new_text": "edited"}]}
    assert workspace.json("POST", "/files/patch", json=edit)["path"] == edit["path"]
    workspace.json("PUT", "/files?path=d%FF/caf%E8&append=true", content=b"!")
    assert listed() == expected | {SPELLED[0]: "edited", SPELLED[1]: "file 1!"}
    assert workspace.request("DELETE", "/files?path=d%FF/caf%E9").status_code == 204
    assert delete(workspace, f"{FOLDER}/{SPELLED[1]}").status_code == 204
    assert listed() == {SPELLED[2]: "file 2", SPELLED[3]: "file 3"}
    missing = workspace.request("GET", "/files/stat?path=d%FF/caf%E9")
    assert (missing.status_code, SPELLED[0] in missing.json()["error"]["message"]) == (404, True)


def test_names_that_look_alike_stay_apart(ws, needs):
    ws.sh(f"{MAKE}; git init -q --separate-git-dir ~/repository; mv .git ~/pointer")
    check_names(ws)
    ws.write(f"{FOLDER}/{SPELLED[0]}", b"new")
    assert ws.sh(r"cd $'d\xff'; mv ~/pointer .git; cat $'caf\xe9'") == "new"
    commit = {"path": FOLDER, "message": "one", "paths": [SPELLED[0]]}
    assert ws.json("POST", "/git/commit", json=commit)["exit_code"] == 0
    untracked = ws.json("GET", "/git/status", params={"path": FOLDER})["entries"]
    assert [entry["path"] for entry in untracked] == SPELLED[2:]

    needs("changes")
    query = {"path_prefix": f"{FOLDER}/{SPELLED[0]}", "hash": True}
    (change,) = ws.json("GET", "/changes", params=query)["data"]
    assert (change["path"], change["sha256"]) == (query["path_prefix"], hashlib.sha256(b"new").hexdigest())
    ws.suspend()
    (item,) = ws.json("POST", "/files/read-many", json={"paths": [change["path"]]})["items"]
    assert item["data"] == "bmV3"
    ws.resume()


def test_a_tree_keeps_them_apart_too(daemon, client, needs):
    needs("volumes")
    tree = daemon.open(mode="file_first")
    execution = client.get(tree.key).executions.run(MAKE)
    assert {change.path for change in execution.changed} == {FOLDER, *(f"{FOLDER}/{one}" for one in SPELLED)}
    check_names(tree)
    files = client.get(tree.key).files
    assert files.write("as Python has it \udce9", "text").path == "/home/user/as Python has it \ufffdE9"
    assert client.get(tree.key).executions.run(r"cat as*$'\xe9'").stdout == b"text"


@pytest.mark.single_host
def test_a_delete_at_or_above_a_mount_is_refused_before_it_removes_anything(
    client, needs, key, name, tmp_path, request
):
    needs("volumes")
    client.volumes.open(name)
    request.addfinalizer(lambda: client.volumes.delete(name, force=True))
    mount = {"host_path": str(tmp_path), "guest_path": "/srv/above/host"}
    workspace = client.open(key, template="minimal", mounts=[mount], volumes={"/data": name})
    files = workspace.files
    kept = ["/srv/above/a", "/srv/above/host/sub/file", "/srv/above/z", "/data/file", "own/mount/file"]
    made = workspace.commands.run("ln -s /srv link; mkdir -p own/mount; sudo mount -t tmpfs none own/mount")
    assert made.exit_code == 0, made
    for path in kept:
        files.write(path, "kept")

    for path in (
        *("/srv/above/host", "/srv/above/host/sub/..", "/srv", "link/above", "/data/", "own"),
        *("/run/keyvm/shares/0", "/run/keyvm/shares/1"),
    ):
        with refused("mount_point"):
            files.remove(path, recursive=True)
    with refused("mount_point"):
        files.remove("/data")
    assert {files.read(path).data for path in kept} == {b"kept"}

    files.remove("link", recursive=True)
    files.remove("/srv/above/host/sub", recursive=True)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_whose_name_only_begins_like_a_mount_is_deleted(ws):
    ws.sh("mkdir -p a/b 'a b'; sudo mount -t tmpfs none 'a b'")
    assert delete(ws, "a", recursive=True).status_code == 204
    assert refusal(delete(ws, "a b", recursive=True))[2] == "mount_point"
