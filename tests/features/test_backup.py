import json
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from client.support import as_json, client_of, keyvm, refused, sh
from harness import Counter
from resources.templates.recipes import build


@pytest.fixture(autouse=True)
def _movable(needs):
    needs("movable_home")


@pytest.mark.heavy
def test_a_workspace_moves_to_another_home_with_its_memory_and_checkpoints(daemon, new_daemon, tmp_path):
    workspace, file = daemon.open(labels={"team": "web"}), tmp_path / "moved.keyvm"
    counter = Counter(workspace)
    workspace.sh("echo old >file; sudo install -m 600 /dev/null /secret")
    workspace.result("/snapshot", label="earlier")
    workspace.write("file", b"new")
    assert counter.next() == 1
    assert as_json(daemon, "export", workspace.key, file.name, cwd=tmp_path)["bytes"] == file.stat().st_size
    assert (counter.next(), file.stat().st_mode & 0o777) == (2, 0o600)

    other = new_daemon(KEYVM_CACHE=tmp_path / "empty")
    assert keyvm(other, "import", file).stdout.decode() == f"Imported {workspace.key}\n"
    arrived = other.open(workspace.key)
    assert (counter.next(arrived), arrived.view()["labels"]) == (2, {"team": "web"})
    assert arrived.sh("cat file; stat -c ' %U %a' /secret") == "new root 600"
    arrived.result("/rollback", checkpoint="earlier")
    assert (arrived.sh("cat file"), counter.next(arrived)) == ("old", 1)
    assert as_json(other, "import", file, code=1)["error"]["details"]["reason"] == "key_in_use"


@pytest.mark.heavy
def test_an_export_brings_its_template_and_says_what_it_leaves(client, new_daemon, tmp_path, key, name):
    build(client, name, "echo built >/made")
    client.secrets.set(name.upper(), "value")
    workspace = client.open(key, template=name, secrets=[name.upper()])
    client.export_workspace(key, tmp_path / "file")
    workspace.delete()
    with client_of(new_daemon()) as other:
        assert other.import_workspace(tmp_path / "file", key="copy").left_out == [
            f"the secret {name.upper()}"
        ]
        other.get("copy").reset()
        assert sh(other.get("copy"), "cat /made") == "built"


@pytest.mark.single_host
def test_a_tree_moves_and_a_bad_file_changes_nothing(daemon, client, tmp_path, key):
    staged = set(daemon.home.glob("staging/*"))
    file, workspace = tmp_path / "tree", client.open(key, template="minimal", mode="file_first")
    workspace.files.write("a", "text")
    with refused("invalid_path"):
        client.export_workspace(key, daemon.home / "inside")
    client.export_workspace(key, file)
    with refused("invalid_path"):
        client.export_workspace(key, file)
    client.import_workspace(file, key=f"{key}/copy")
    assert client.get(f"{key}/copy").files.read("a").data == b"text"

    manifest = json.loads(zipfile.Path(file, "manifest.json").read_text())
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-30])
    for path, reason in ((cut, "invalid_export"), (tmp_path / "missing", "file_error")):
        with refused(reason):
            client.import_workspace(path, key="bad")
    escaping = {"entries": [{"name": "../../out", "kind": "folder"}]}
    for change, reason in (({"format": 2}, "newer_export"), (escaping, "invalid_export")):
        with zipfile.ZipFile(cut, "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest | change))
        with refused(reason):
            client.import_workspace(cut, key="bad")
    assert (client.list_workspaces(key="bad").data, set(daemon.home.glob("staging/*")) - staged) == (
        [],
        set(),
    )


@pytest.mark.heavy
def test_a_backup_of_a_busy_home_is_a_home(new_daemon, tmp_path):
    daemon = new_daemon()
    busy, asleep = daemon.open(), daemon.open()
    with client_of(daemon) as client:
        client.secrets.set("TOKEN", "kept")
        client.open("tree", template="minimal", mode="file_first").files.write("a", "text")
        client.volumes.open("shared")
        client.get(asleep.key).attach("shared", "/mnt/shared")
    counters = [Counter(busy), Counter(asleep)]
    asleep.sh("echo shared >/mnt/shared/file")
    asleep.suspend()
    # What it has counted in memory and what it has written agree only if both are of one instant.
    loop = busy.start("until test -e stop; do echo $((++n)) >>log; sleep .02; done; echo $n")
    busy.write("before", b"")
    with ThreadPoolExecutor() as pool:
        backing_up = pool.submit(keyvm, daemon, "backup", tmp_path / "backup")
        while not backing_up.done():
            busy.sh("true")
        backing_up.result()
    busy.write("after", b"")
    daemon.kill(signal.SIGTERM)

    restored = new_daemon(home=tmp_path / "backup", KEYVM_CACHE=tmp_path / "empty")
    assert restored.api_key == daemon.api_key
    copies = [restored.open(one.key) for one in (busy, asleep)]
    assert [counter.next(copy) for counter, copy in zip(counters, copies, strict=True)] == [1, 1]
    assert copies[0].sh("touch stop; ls").split() == ["before", "log", "stop"]
    counted = int(copies[0].read_output(loop, stdout_offset=0, wait_ms=30_000)["stdout"]["data"])
    assert copies[0].sh("cat log").split() == [str(number + 1) for number in range(counted)]
    assert copies[1].sh("cat /mnt/shared/file; echo $TOKEN", secret_refs=["TOKEN"]) == "shared\nkept"
    with client_of(restored) as client:
        assert client.get("tree").files.read("a").data == b"text"
