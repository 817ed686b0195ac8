"""The forms that a saved machine takes, and machines that wait ready."""

import json
import shutil
import signal

import pytest
from harness import Counter, wait_until

pytestmark = pytest.mark.heavy


def image_of(workspace):
    return json.loads((workspace.folder / "seal.json").read_text())["files"]


def own_mib(workspace):
    files = [(workspace.folder / name).stat() for name in image_of(workspace)]
    return sum(one.st_blocks * 512 for one in files if one.st_nlink == 1) >> 20


def test_a_cold_workspace_is_compressed_and_goes_on(new_daemon):
    workspace = new_daemon(KEYVM_COMPRESS_AFTER_SECONDS=1).open()
    counter = Counter(workspace)
    for count in (1, 2):
        workspace.suspend(durable=True)
        wait_until(lambda: ".zst" in str(image_of(workspace)), "compression")
        assert own_mib(workspace) < 20
        copy = workspace.fork()
        assert workspace.resume()["memory_restored"]
        assert (counter.next(), counter.next(copy)) == (count, count)


def test_older_memory_never_meets_a_newer_disk(daemon, needs, tmp_path):
    needs("separate_disk")
    workspace = daemon.open()
    workspace.suspend(durable=True)
    names = [*image_of(workspace), "seal.json", "durable"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(workspace.folder / name, tmp_path / name)
    workspace.resume()
    # The older memory under the newer seal, then with its own.
    for restored in (names[:-2], names):
        workspace.sh("echo newer >>file")
        workspace.suspend(durable=True)
        for name in restored:
            (workspace.folder / name).unlink(missing_ok=True)
            shutil.copy(tmp_path / name, workspace.folder / name)
        assert workspace.resume()["cold_boot_reason"] == "memory_image_damaged"
    assert workspace.sh("cat file") == "newer\nnewer"


def test_forks_on_qemu_share_memory_and_each_stores_its_changes(emulated):
    parent = emulated.open()
    counter = Counter(parent)
    parent.suspend(durable=True)
    assert own_mib(parent) < 64
    parent.resume()
    parent.sh("head -c 200M /dev/urandom >/dev/shm/held; cksum /dev/shm/held >sum")
    copies = [parent.fork(), parent.fork()]
    for number, one in enumerate((parent, *copies)):
        one.sh(f"echo {number} >/dev/shm/own")
        one.suspend(durable=True)
        assert own_mib(one) < 64
    emulated.finish(parent.request("DELETE"))
    for number, copy in enumerate(copies, 1):
        assert copy.resume()["memory_restored"]
        assert (copy.sh("cksum /dev/shm/held | cmp - sum; cat /dev/shm/own"), counter.next(copy)) == (
            str(number),
            1,
        )
    # With this much of its own, it stops borrowing.
    copy.sh("head -c 200M /dev/urandom >/dev/shm/held; cksum /dev/shm/held >sum")
    copy.suspend(durable=True)
    assert "memory" in image_of(copy)
    assert copy.resume()["memory_restored"]
    copy.sh("cksum /dev/shm/held | cmp - sum")
    emulated.delete_workspaces()


def test_by_default_a_spare_gives_each_key_a_machine_of_its_own(new_daemon):
    daemon = new_daemon(KEYVM_WARM_POOL="", KEYVM_FREEZE_AFTER_SECONDS=3600)
    first = daemon.open()
    first.write("private", b"")
    wait_until(lambda: 'keyvm_workspaces{state="frozen"} 1.0' in daemon.api.get("/metrics").text, "a spare")
    (spare,) = {path.name for path in daemon.home.glob("machines/*")} - {first.id}
    second = daemon.open(labels={"a": "b"}, egress={"mode": "none"})
    assert (second.id, second.view()["labels"], second.reply["created"]) == (spare, {"a": "b"}, True)
    assert (second.sh("ls"), second.json("GET", "/egress")["mode"]) == ("", "none")
    assert len(daemon.api.get("/v1/workspaces").json()["data"]) == 2
    second.write("kept", b"yes")
    daemon.kill()
    # Its spares would count as leaks.
    daemon.env["KEYVM_WARM_POOL"] = "0"
    assert daemon.start().open(second.key).read("kept") == b"yes"
    daemon.kill(signal.SIGTERM)
    assert {path.name for path in daemon.home.glob("machines/*")} == {first.id, second.id}


def test_a_resume_takes_the_qemu_that_waits_for_it(new_daemon):
    workspace = new_daemon(KEYVM_RUNTIME="qemu", KEYVM_WARM_POOL=1).open()
    counter = Counter(workspace)
    before = workspace.pids
    workspace.suspend(durable=True)
    waiting = wait_until(lambda: set(workspace.pids) - set(before), "a QEMU")
    assert workspace.resume()["memory_restored"]
    assert (counter.next(), set(workspace.pids)) == (1, waiting)
    workspace.daemon.kill(signal.SIGTERM)
    assert workspace.pids == []
    workspace.daemon.env["KEYVM_WARM_POOL"] = "0"
