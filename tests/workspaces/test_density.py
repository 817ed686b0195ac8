"""Idle workspaces count with the memory that they hold, and those at work with their whole size."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from client.support import client_of
from harness import Counter, refusal, wait_until

SIZE = {"memory_mib": 1024}
GROW = "date +%s%N; python3 -c 'bytearray(b\"x\") * (700 << 20)'; date +%s%N"
TOUCH = 'import mmap; f = open("/mnt/held", "r+b"); mmap.mmap(f.fileno(), 0)[::4096] = b"x" * 115200'


def test_frozen_workspaces_stay_in_memory_and_grow_in_turn_even_under_the_next_daemon(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=1900, KEYVM_HIBERNATE_AFTER_SECONDS=3600)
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
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=1500, KEYVM_HIBERNATE_AFTER_SECONDS=3600)
    frozen = daemon.open(caps=SIZE)
    daemon.open(caps=SIZE, idle_policy="never")
    assert frozen.view()["residency"] == "frozen"
    assert refusal(frozen.request("POST", "/exec", json=frozen.command("true")))[2] == "host_capacity"
    assert frozen.view()["residency"] == "hibernated"
    wait_until((frozen.folder / "durable").exists, "the sync")


def test_memory_that_no_process_has_mapped_is_counted(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=1500, KEYVM_HIBERNATE_AFTER_SECONDS=3600)
    full = daemon.open(caps=SIZE)
    full.sh("sudo mount -t tmpfs -o size=500M none /mnt; sudo chmod 777 /mnt; truncate -s 450M /mnt/held")
    daemon.open(caps=SIZE)
    assert full.view()["residency"] == "frozen"
    full.sh(f"python3 -c '{TOUCH}'")
    daemon.open(caps=SIZE)
    assert full.view()["residency"] == "hibernated"
