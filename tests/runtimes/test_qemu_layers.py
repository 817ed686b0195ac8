"""Copies of a qemu workspace share its large disk, as layers that never change."""

import contextlib

import pytest
from client.support import keyvm
from harness import Counter, wait_until
from slow.faults.points import Points

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

FILL = "head -c 1M /dev/urandom >seed; for n in $(seq 80); do cat seed; done >{}; sync"
SUMS = "sudo sh -c 'echo 3 >/proc/sys/vm/drop_caches'; cksum *.data"


def layers(workspace):
    return [one.stat().st_ino for one in sorted(workspace.folder.glob("disk.?.qcow2"))]


def delete(workspace):
    workspace.daemon.finish(workspace.request("DELETE"))


@pytest.fixture
def points():
    with contextlib.closing(Points()) as points:
        yield points


def test_copies_share_layers_and_go_their_own_ways(new_daemon, tmp_path):
    daemon = new_daemon(KEYVM_RUNTIME="qemu")
    source = daemon.open(idle_policy="never")
    counter = Counter(source)
    first = source.sh(f"{FILL.format('a.data')}; {SUMS}")
    checkpoint = source.result("/snapshot", label="first")["checkpoint_id"]
    second = source.sh(f"{FILL.format('b.data')}; {SUMS}")
    fork = source.fork()
    assert layers(fork) == layers(source)
    assert len(layers(fork)) == 2
    assert (fork.folder / "disk.qcow2").stat().st_size < 16 << 20

    changed = fork.sh(f"dd if=/dev/zero of=a.data bs=1k seek=5 count=1 conv=notrunc,fsync; {SUMS}")
    assert second == source.sh(SUMS) != changed
    source.result("/rollback", checkpoint=checkpoint)
    assert (source.sh(SUMS), counter.next(), counter.next(fork)) == (first, 1, 1)

    keyvm(daemon, "export", fork.key, tmp_path / "export")
    keyvm(daemon, "import", tmp_path / "export", "--key", "imported")
    imported = daemon.open("imported")
    assert (layers(imported), imported.sh(SUMS), counter.next(imported)) == ([], changed, 2)

    delete(source)
    fork.suspend(durable=True)
    wait_until(lambda: not layers(fork), "the merge of the layers that are no longer shared")
    assert fork.resume()["memory_restored"]
    assert (fork.sh(SUMS), counter.next(fork)) == (changed, 2)


@pytest.mark.parametrize("step", [("disk.linked", 1), ("disk.replaced", 1), ("disk.replaced", 2)])
def test_a_daemon_that_dies_while_it_splits_or_merges_a_disk_loses_nothing(points, new_daemon, step):
    daemon = new_daemon(KEYVM_RUNTIME="qemu", KEYVM_FAULT_PORT=points.port)
    source = daemon.open(idle_policy="never")
    counter = Counter(source)
    sums = source.sh(f"{FILL.format('a.data')}; {SUMS}")
    struck = []
    points.arm(step, lambda: struck.append(daemon.kill()))

    def wait_for(has_ended, what):
        wait_until(lambda: struck or has_ended(), what)
        if struck:
            struck.clear()
            daemon.start()

    asked = source.request("POST", "/fork", json={"key": "copy"})
    wait_for(lambda: ("draft.renamed", 1) in points.reached, "the split")
    daemon.finish(asked)
    source.sh(f"echo own >own; {SUMS}")
    copy = daemon.open("copy")
    assert (copy.sh(f"ls own; {SUMS}"), counter.next(copy)) == (sums, 1)

    delete(copy)
    source.request("POST", "/suspend")
    wait_for(lambda: not layers(source), "the merge")
    assert source.resume()["memory_restored"]
    assert (source.sh(SUMS), counter.next(), layers(source)) == (sums, 1, [])
