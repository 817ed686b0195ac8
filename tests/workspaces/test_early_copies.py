"""A large disk is shared, or copied while its workspace runs. The copy must still be that of one moment."""

import contextlib

import pytest
from harness import wait_until

from keyvm.runtimes.contract import WORTH_COPYING_EARLY_BYTES

pytestmark = [pytest.mark.contract, pytest.mark.single_host]

FILL = f"""
head -c 1M /dev/urandom >seed
mkdir kept; for n in $(seq {(WORTH_COPYING_EARLY_BYTES >> 20) + 30}); do cp seed kept/$n; done
cp seed mapped; cp seed written; mkdir even; cp seed even/moved; truncate -s 64M sparse; cat seed >>sparse
sudo rm -r /usr/share/doc; sudo install -D -o daemon -m 4750 seed /usr/share/doc/alone
sudo chmod 711 /usr/share/doc; touch -d 2001-01-01 kept kept/1; sync"""
# Each round checks that three files are as the last round has left them.
WRITER = """
import itertools, mmap, os, time
mapped = mmap.mmap(os.open("mapped", os.O_RDWR), 0)
written = os.open("written", os.O_RDWR)
names = "even", "odd"
for round in itertools.count(1):
    mapped[:8] = number = b"%8d" % round
    os.pwrite(written, number, 0)
    os.utime(written, (1, 1))
    os.rename(names[1 - round % 2], names[round % 2])
    open("going", "w").close()
    time.sleep(0.07)
    assert open("mapped", "rb").read(8) == open("written", "rb").read(8) == number
    assert not os.path.exists(names[1 - round % 2]) and os.listdir(names[round % 2]) == ["moved"]
    if os.path.exists("stop"):
        break
"""
LISTING = """sudo find kept sparse /usr/share/doc -printf '%p %m %U %T@\\n' | sort
sudo cat kept/{1,2,90} sparse /usr/share/doc/alone | cksum"""


@pytest.fixture(scope="module")
def source(ws):
    ws.sh(FILL)
    ws.write("writer.py", WRITER.encode())
    return ws


@contextlib.contextmanager
def followed(workspace):
    """Keep a call open, which a restart of the machine would cut. Its disk is then not split."""
    session = workspace.start("echo here; sleep 999")
    path = f"/v1/workspaces/{workspace.id}/exec/{session}/output?follow=true"
    with workspace.daemon.api.stream("GET", path) as stream:
        next(lines := stream.iter_lines())
        yield lines


def fork_while_followed(workspace):
    with followed(workspace):
        return workspace.fork()


@pytest.mark.slow_when_emulated
def test_a_fork_has_the_files_that_its_memory_remembers(daemon, source):
    before = source.sh(LISTING)
    writer = source.start("python3 writer.py")
    source.sh("until [ -e going ]; do sleep .05; done; sleep .3")
    for workspace in (fork_while_followed(source), source.fork(), source):
        workspace.sh("touch stop")
        ended = workspace.read_output(writer, wait_ms=60_000)
        assert ended["session"]["exit_code"] == 0, ended["stderr"]
        assert workspace.sh(LISTING) == before
    assert "copied early" not in daemon.log


@pytest.mark.heavy
def test_a_daemon_that_dies_during_the_copy_leaves_the_source_whole(new_daemon):
    daemon = new_daemon()
    source = daemon.open(idle_policy="never")
    source.sh(f"{FILL}; for n in $(seq 8); do cat kept/* >large$n; done; sync", timeout_ms=300_000)
    before = source.sh(LISTING)
    with followed(source):
        asked = source.request("POST", "/fork", json={"key": "copy"})
        wait_until(lambda: list(daemon.home.glob("machines/*.draft/disk*")), "the copy")
        daemon.kill()
    daemon.start().finish(asked)
    assert daemon.open("copy").sh(LISTING) == source.fork().sh(LISTING) == before
    assert "copied early" not in daemon.log
