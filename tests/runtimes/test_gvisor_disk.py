"""On gVisor, disk_gib holds however a guest writes, and the guest can delete files and go on."""

import asyncio
import subprocess

import pytest
from harness import Counter, wait_until
from namespaces import unshare

from keyvm.runtimes.host import usage

GIB = 1 << 30
MARGIN = 256 << 20
# The host's file system adds blocks of its own, which cannot be counted ahead.
BOOKKEEPING = 1 << 20
FULL = "No space left on device"
MAP_AND_FILL = """python3 -c "
import mmap, os
file = os.open('{}', os.O_RDWR | os.O_CREAT); os.ftruncate(file, 4 << 30); memory = mmap.mmap(file, 0)
for at in range(0, 4 << 30, 4096): memory[at] = 1" """


@pytest.fixture
def workspace(gvisor):
    workspace = gvisor.open(idle_policy="never", caps={"disk_gib": 1})
    # The tests have less to write.
    workspace.sh("fallocate -l 960M ballast")
    yield workspace
    gvisor.delete_workspaces()


def taken(workspace):
    """The large files of these tests belong to the main user, who is the host's."""
    return asyncio.run(usage.measure(workspace.folder / "disk"))


def test_the_size_holds_until_a_resize_raises_it(workspace):
    assert FULL in workspace.run("head -c 100M /dev/zero >more").stderr
    assert taken(workspace) < GIB + BOOKKEEPING
    workspace.result("/caps", "PATCH", disk_gib=2)
    workspace.sh("fallocate -l 200M more")


@pytest.mark.heavy
def test_a_full_disk_refuses_writes_until_files_are_deleted_or_it_grows(workspace):
    counter = Counter(workspace)
    assert FULL in workspace.run("fallocate -l 100M more").stderr
    assert FULL in workspace.run("cat /dev/zero >more").stderr
    assert GIB - (1 << 20) < taken(workspace) < GIB + BOOKKEEPING
    assert FULL in workspace.run("for n in {1..999}; do mkdir $n || exit; done").stderr
    assert workspace.sh("df -m --output=size,pcent / | tail -n1").split() == ["1024", "100%"]
    response = workspace.request("PUT", "/files", params={"path": "/tmp/note"}, content=bytes(1 << 20))
    assert response.json()["error"]["details"]["reason"] == "disk_full"
    # It can still be overwritten, renamed, saved and copied.
    workspace.sh("echo new | dd of=ballast conv=notrunc; mv more renamed")
    workspace.suspend()
    workspace.resume()
    assert counter.next() == 1
    assert FULL in workspace.fork().run("head -c 1M /dev/zero >more").stderr

    workspace.sh("rm renamed; head -c 30M /dev/zero >more")
    assert workspace.result("/caps", "PATCH", disk_gib=2)["disk"]["applies_at"] == "now"
    workspace.sh("fallocate -l 500M large")
    workspace.suspend()
    workspace.result("/caps", "PATCH", disk_gib=3)
    workspace.resume()
    assert workspace.sh("df -m --output=size / | tail -n1") == "3072"


def test_deleted_files_that_are_open_and_scattered_bytes_count(workspace):
    assert (
        FULL in workspace.run("exec 3<ballast; rm ballast; sleep 999 >&- 2>&- & fallocate -l 100M a").stderr
    )
    workspace.sh("pkill sleep; while pgrep sleep; do :; done; fallocate -l 1010M a")
    scatter = "import os; file = os.open('b', os.O_WRONLY | os.O_CREAT)"
    scatter += "\nfor at in range(1, 1 << 30, 8192): os.pwrite(file, b'x', at)"
    assert FULL in workspace.run(f'python3 -c "{scatter}"').stderr
    assert taken(workspace) < GIB + BOOKKEEPING


def test_many_large_writes_at_once_share_the_room(workspace):
    program = """import os, threading
data = bytes(50 << 20)
for name in range(24):
    threading.Thread(target=os.write, args=(os.open(f'{name}', os.O_WRONLY | os.O_CREAT), data)).start()"""
    assert workspace.run(f'python3 -c "{program}"').stderr.count(FULL) == 23
    assert taken(workspace) < GIB + BOOKKEEPING


def test_a_process_that_fills_the_disk_through_a_mapping_is_ended_alone(workspace):
    counter = Counter(workspace)
    assert workspace.sh(MAP_AND_FILL.format("sparse") + "|| kill -l $?") == "BUS"
    assert taken(workspace) < GIB + MARGIN
    assert counter.next() == 1
    workspace.sh("rm sparse; head -c 30M /dev/zero >more; truncate -s 1T sparse")


@pytest.mark.heavy
def test_a_writer_that_starts_again_and_again_ends_the_machine_and_gains_nothing_by_a_boot(workspace):
    workspace.start(f"while :; do {MAP_AND_FILL.format('a')}; done")
    workspace.wait_for(observed_state="suspended")
    assert GIB < taken(workspace) < GIB + MARGIN
    workspace.resume()
    assert FULL in workspace.run(MAP_AND_FILL.format("a")).stderr
    workspace.sh("rm a; head -c 30M /dev/zero >more")


def test_a_deleted_workspaces_files_go_even_if_the_daemon_dies_meanwhile(new_daemon):
    daemon = new_daemon(KEYVM_RUNTIME="gvisor")
    deleted, interrupted = daemon.open(), daemon.open()
    for workspace in (deleted, interrupted):
        workspace.sh("sudo install -d -o 7 -m 700 /theirs; sudo touch /theirs/file")
    daemon.finish(deleted.request("DELETE"))
    assert not deleted.folder.exists()
    wait_until(lambda: not list(daemon.home.glob("trash/*")), "the removal")
    interrupted.suspend(durable=True)
    daemon.kill()
    (daemon.home / "trash").mkdir(exist_ok=True)
    interrupted.folder.rename(daemon.home / "trash/left")
    daemon.start()
    wait_until(lambda: not list(daemon.home.glob("trash/*")), "the next daemon's removal")


def test_checkpoints_share_equal_files_and_each_still_rolls_back_exactly(gvisor):
    workspace = gvisor.open()
    listing = "find . -printf '%p %m %U %n %T@ %l\\n' -type f -exec sudo cksum {} + | sort"
    workspace.sh("""head -c 20M /dev/urandom >large; mkdir folder; ln -s /etc link
        for name in edited chowned joined parted folder/same; do echo 1 >$name; done
        ln parted twin; cp -p joined other""")
    states = {"first": workspace.sh(listing)}
    first = workspace.result("/snapshot", label="first")["checkpoint_id"]
    workspace.sh("""cp -p edited time; echo 2 >edited; touch -r time edited; sudo chown 7 chowned
        ln -f joined other; rm twin; cp -p parted twin; rm link; cp -a folder link""")
    states["second"] = workspace.sh(listing)
    second = workspace.result("/snapshot", label="second")["checkpoint_id"]
    disks = [gvisor.home / "checkpoints" / one / "disk" for one in (first, second)]
    du = [*(word for word in unshare() if word != "--net"), "du", "-sB1", *disks]
    assert int(subprocess.check_output(du).splitlines()[1].split()[0]) < 1 << 20
    for name in ("first", "second", "first"):
        workspace.result("/rollback", checkpoint=name)
        assert workspace.sh(listing) == states[name]
        workspace.sh("echo spoiled >>large; echo spoiled >>folder/same")
    gvisor.delete_workspaces()
