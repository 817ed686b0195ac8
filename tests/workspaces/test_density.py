"""Real machines on a host that is short of memory. test_admission_rules.py has the order of the steps."""

import contextlib
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
from client.support import client_of
from harness import Counter, kill_and_wait, refusal, wait_until
from resources.egress.servers import HOST, Echo, serving

from keyvm.runtimes.growth import guard
from keyvm.runtimes.gvisor.machine import _guest_memory

SIZE = {"memory_mib": 1024}
GROW = "date +%s%N; python3 -c 'bytearray(b\"x\") * (700 << 20)'; date +%s%N"
TOUCH = 'import mmap; f = open("/mnt/held", "r+b"); mmap.mmap(f.fileno(), 0)[::4096] = b"x" * 115200'
BY_SIZE = {"KEYVM_ADMISSION": "size", "KEYVM_HIBERNATE_AFTER_SECONDS": 3600}
# It takes 700 MiB, says so, and keeps them until it is told to end.
KEEP = """python3 -c '
import os, time
held = b"x" * (700 << 20)
open("full", "w").close()
while not os.path.exists("end"): time.sleep(0.05)'"""
# Each of these takes 600 MiB in a way that neither a stop of gVisor's kernel nor its pause would interrupt.
UNSTOPPABLE = {
    "read": 'held = os.read(os.open("holes", os.O_RDONLY), size)',
    "readv": 'os.readv(os.open("holes", os.O_RDONLY), [mmap.mmap(-1, size // 100) for _ in range(100)])',
    "write": 'os.write(os.open("holes", os.O_WRONLY), bytes(size))',
    "zero": 'held = os.read(os.open("/dev/zero", os.O_RDONLY), size)',
    "populate": "held = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)",
    "fallocate": 'os.posix_fallocate(os.memfd_create("held"), 0, size)',
    "scatter": 'm = mmap.mmap(-1, size)\nfor at in range(0, 1 << 20, 4096): m[at :: 1 << 20] = b"x" * 600',
}
# This runs the daemon with a growth guard to which the host always seems to have no memory left.
ALWAYS_SHORT = """
import runpy, sys
from keyvm.runtimes.growth import limits
limits._HOSTS_LAST_BYTES = 1 << 60
sys.argv = sys.argv[3:]
runpy.run_module("keyvm", run_name="__main__", alter_sys=True)
"""


@pytest.fixture
def crowded(new_daemon):
    """Two workspaces of 1 GiB share 1,300 MiB, and one of them has taken 700."""
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=1300, KEYVM_FREEZE_AFTER_SECONDS=3600)
    full, other = daemon.open(caps=SIZE), daemon.open(caps=SIZE)
    assert (full.view()["residency"], other.view()["residency"]) == ("resident", "resident")
    other.start("sleep 999")
    session = full.start(KEEP)
    full.sh("until [ -e full ]; do sleep .05; done")
    return full, session, other


def wait_for_end(workspace, session):
    def ended():
        found = workspace.read_output(session, wait_ms=10_000)["session"]
        return found if found["state"] != "running" else None

    return wait_until(ended, "the command's end")


def unstoppable(kind):
    return f"truncate -s 600M holes; python3 -c 'import mmap, os; size = 600 << 20; {UNSTOPPABLE[kind]}'"


def guard_of(daemon):
    for child in psutil.Process(daemon.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "growth/guard.py" in "".join(child.cmdline()):
                return child
    return None


@pytest.mark.heavy
@pytest.mark.contract
def test_a_workspace_that_grows_is_held_until_there_is_room_and_its_timeout_waits(crowded, needs):
    needs("growth_limit")
    full, _, growing = crowded
    kill_and_wait((first := guard_of(full.daemon)).pid)
    wait_until(lambda: guard_of(full.daemon) not in (None, first), "another guard")
    session = growing.start(f"touch end; {KEEP}", timeout_ms=20_000)

    def is_refused():
        response = growing.request("POST", "/exec", json=growing.command("true"))
        return not response.is_success and refusal(response)[2] == "host_capacity"

    # Seven refusals take longer than the command's timeout. An earlier hold can end, since its neighbour
    # is measured again and again, and may give back a few pages.
    wait_until(lambda: all(is_refused() for _ in range(7)), "the lasting hold")
    assert growing.view()["residency"] == "frozen"
    assert full.sh("touch end; echo alive") == "alive"
    growing.wait_for(residency="resident")
    ended = wait_for_end(growing, session)
    assert (ended["exit_code"], ended["timed_out"]) == (0, False)


@pytest.mark.heavy
@pytest.mark.contract
def test_watched_machines_stand_still_without_a_daemon_and_go_on_under_the_next(crowded, needs):
    needs("growth_limit")
    full, session, watched = crowded
    daemon = full.daemon
    counter = Counter(watched)
    timed = watched.start("until [ -e end ]; do sleep .05; done", timeout_ms=15_000)
    machine = psutil.Process(watched.pids[0])
    daemon.kill()
    wait_until(lambda: machine.status() == psutil.STATUS_STOPPED, "the guard's stop")
    # The stop itself is under test, and has to outlast the timeout.
    time.sleep(15)
    daemon.start()
    watched.sh("touch end")
    assert wait_for_end(watched, timed)["exit_code"] == 0
    full.sh("touch end")
    assert (wait_for_end(full, session)["exit_code"], counter.next(), watched.pids[0]) == (0, 1, machine.pid)


def test_workspaces_that_all_grow_at_once_all_finish(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=1100, KEYVM_FREEZE_AFTER_SECONDS=3600)
    workspaces = [daemon.open(caps=SIZE) for _ in range(4)]
    with client_of(daemon) as client, ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda one: client.get(one.key).commands.run(GROW), workspaces))
    assert [run.exit_code for run in runs] == [0] * 4


@pytest.mark.heavy
@pytest.mark.contract
def test_workspaces_that_grow_in_turn_keep_their_connections(new_daemon, needs):
    needs("growth_limit")
    daemon = new_daemon(
        KEYVM_HOST_MEMORY_MIB=2400, KEYVM_FREEZE_AFTER_SECONDS=3600, KEYVM_EGRESS_PERMIT="127.0.0.1"
    )
    workspaces = [daemon.open(caps=SIZE) for _ in range(6)]
    with serving(Echo) as server, client_of(daemon) as client, ThreadPoolExecutor(6) as pool:
        grow = "python3 -c 'import time; held = b\"x\" * (450 << 20); time.sleep(1)'"
        command = f"exec 3<>/dev/tcp/{HOST}/{server.port}; {grow}; echo intact >&3; grep -m1 -o intact <&3"
        runs = list(pool.map(lambda one: client.get(one.key).commands.run(command), workspaces))
    assert [run.stdout for run in runs] == ["intact\n"] * 6


@pytest.fixture
def full_host(new_daemon):
    """A neighbour has left little of the budget, and the growth guard would end whatever it cannot stop."""
    daemon = new_daemon(start=False, KEYVM_RUNTIME="gvisor", KEYVM_HOST_MEMORY_MIB=1100)
    daemon.launcher = [sys.executable, "-c", ALWAYS_SHORT]
    daemon.start()
    return daemon.open(caps={"memory_mib": 896}, idle_policy="never"), daemon.open(caps=SIZE)


def start_until_held(workspace, kind):
    """Return the command's session, once a call has been refused for seconds with the machine still small."""
    session = workspace.start(unstoppable(kind), timeout_ms=60_000)
    workspace.wait_for(residency="frozen")
    assert refusal(workspace.request("POST", "/exec", json=workspace.command("true")))[2] == "host_capacity"
    with guest_memory(workspace) as memory:
        assert os.fstat(memory).st_blocks * 512 < 400 << 20
    return session


def kernel_of(workspace):
    return next(one for one in map(psutil.Process, workspace.pids) if one.cmdline()[:1] == ["runsc-sandbox"])


@contextlib.contextmanager
def guest_memory(workspace):
    with _guest_memory(kernel_of(workspace).pid, range(512)) as files:
        yield next(iter(files.values()))


@pytest.mark.parametrize(
    "kind",
    [one if one == "read" else pytest.param(one, marks=pytest.mark.heavy) for one in UNSTOPPABLE],
)
def test_a_workspace_is_held_in_the_midst_of_a_large_system_call(full_host, kind):
    neighbour, growing = full_host
    session = start_until_held(growing, kind)
    neighbour.suspend()
    growing.wait_for(residency="resident")
    assert wait_for_end(growing, session)["exit_code"] == 0


def test_processes_that_fill_mapped_memory_are_halted_without_the_daemon(full_host):
    _, growing = full_host
    daemon = psutil.Process(growing.daemon.pid)
    kernel = kernel_of(growing)
    growing.start(f"sleep 1; {unstoppable('scatter')}")
    daemon.suspend()

    def is_still():
        with contextlib.suppress(psutil.NoSuchProcess):
            is_running = any(one.status() == psutil.STATUS_RUNNING for one in kernel.children(recursive=True))
            return kernel.status() == psutil.STATUS_STOPPED and not is_running

    try:
        wait_until(is_still, "the halt")
        with guest_memory(growing) as memory:
            assert os.fstat(memory).st_blocks * 512 < 400 << 20
    finally:
        daemon.resume()


@pytest.mark.heavy
def test_halting_a_guest_does_not_harm_the_processes_that_are_being_made(new_daemon):
    workspace = new_daemon(KEYVM_RUNTIME="gvisor").open()
    for _ in range(4):
        # A restored kernel has no spare host processes, so it makes one for each of the guest's.
        workspace.suspend()
        workspace.resume()
        kernel = kernel_of(workspace)
        with ThreadPoolExecutor(1) as pool:
            forks = pool.submit(workspace.sh, "for i in $(seq 60); do sleep 1 & done; wait; echo unharmed")
            while not forks.done():
                kernel.suspend()
                guard._interrupt_guest(f"/proc/{kernel.pid}/task")
                kernel.resume()
                wait([forks], timeout=0.001)
        assert forks.result() == "unharmed"


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["read", "zero", "populate"])
@pytest.mark.parametrize("mishap", ["suspend", "crash"])
def test_a_workspace_that_is_held_in_a_system_call_keeps_its_processes(full_host, kind, mishap):
    neighbour, growing = full_host
    session = start_until_held(growing, kind)
    if mishap == "crash":
        growing.daemon.kill()
        growing.daemon.start()
    growing.suspend()
    neighbour.suspend()
    growing.resume()
    assert wait_for_end(growing, session)["exit_code"] == 0


@pytest.mark.heavy
def test_workspaces_that_all_read_a_large_file_at_once_all_finish(full_host):
    neighbour, first = full_host
    daemon = first.daemon
    neighbour.suspend()
    workspaces = [first, *(daemon.open(caps=SIZE) for _ in range(5))]
    with client_of(daemon) as client, ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(lambda one: client.get(one.key).commands.run(unstoppable("read")), workspaces))
    assert [run.exit_code for run in runs] == [0] * 6


def test_a_machine_that_grows_on_while_it_is_stopped_is_ended_before_the_host_runs_out(full_host):
    neighbour, unruly = full_host
    counter = Counter(neighbour)
    unruly.sh("echo kept >note")
    offsets = iter(range(200 << 20, 1 << 30, 16 << 20))
    machine = psutil.Process(unruly.pids[0])

    def grow():
        """Take memory as a guest would that has broken out of gVisor's control."""
        os.posix_fallocate(memory, next(offsets), 16 << 20)
        return psutil.wait_procs([machine], 0.05)[0]

    with guest_memory(unruly) as memory:
        wait_until(grow, "the machine's end")
    unruly.wait_for(observed_state="suspended")
    assert counter.next() == 1
    neighbour.suspend()
    unruly.resume()
    note = unruly.run("cat note")
    assert (note.stdout, "went on taking memory" in str(note.excerpts["notices"])) == ("kept\n", True)


def test_frozen_workspaces_stay_in_memory_and_grow_in_turn_even_under_the_next_daemon(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=1900, **BY_SIZE)
    workspaces = [daemon.open(caps=SIZE)]
    counter = Counter(workspaces[0])
    workspaces += [daemon.open(caps=SIZE) for _ in range(3)]
    assert [one.view()["residency"] for one in workspaces[:-1]] == ["frozen"] * 3
    pids = workspaces[0].pids
    assert (counter.next(), workspaces[0].pids[0]) == (1, pids[0])

    daemon.kill()
    daemon.start()
    with client_of(daemon) as client, ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda one: client.get(one.key).commands.run(GROW), workspaces))
    assert [run.exit_code for run in runs] == [0] * 4
    spans = sorted(list(map(int, run.stdout.split())) for run in runs)
    assert all(earlier[1] < later[0] for earlier, later in itertools.pairwise(spans))
    with client_of(daemon) as client:
        client.get(workspaces[0].key).commands.run("true")
    assert counter.next() == 2


def test_a_frozen_workspace_that_finds_no_room_to_wake_is_hibernated_durably(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=1500, **BY_SIZE)
    frozen = daemon.open(caps=SIZE)
    daemon.open(caps=SIZE, idle_policy="never")
    assert frozen.view()["residency"] == "frozen"
    assert refusal(frozen.request("POST", "/exec", json=frozen.command("true")))[2] == "host_capacity"
    assert frozen.view()["residency"] == "hibernated"
    wait_until((frozen.folder / "durable").exists, "the sync")


def test_memory_that_no_process_has_mapped_is_counted(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=1500, **BY_SIZE)
    full = daemon.open(caps=SIZE)
    full.sh("sudo mount -t tmpfs -o size=500M none /mnt; sudo chmod 777 /mnt; truncate -s 450M /mnt/held")
    daemon.open(caps=SIZE)
    assert full.view()["residency"] == "frozen"
    full.sh(f"python3 -c '{TOUCH}'")
    daemon.open(caps=SIZE)
    assert full.view()["residency"] == "hibernated"
