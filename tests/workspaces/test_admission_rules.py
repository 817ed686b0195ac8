"""How admission counts, holds and evicts machines, on the fake runtime. Each holds 100 MiB at first."""

import asyncio
import contextlib
import uuid

import pytest
from fakes.clock import skipping_loop
from fakes.daemon import FakeDaemon

from keyvm.models.workspaces import OpenRequest
from keyvm.workspaces.machine.egress import Egress

BUDGET_MIB = 1000


class Host:
    def __init__(self, home, loop, **settings):
        self.daemon = FakeDaemon(home, host_memory_mib=BUDGET_MIB, freeze_after_seconds=3600, **settings)
        self.wait = loop.run_until_complete
        self.wait(self.daemon.start())

    def open(self, **fields):
        key = uuid.uuid4().hex
        request = OpenRequest(key=key, template="minimal", caps={"memory_mib": 768}, **fields)
        opened = self.wait(self.daemon.request("open", None, key, request))
        self.wait(opened.operation.require_success())
        return opened.workspace

    def process(self, workspace):
        return self.daemon.host.process_in(workspace.folder)

    def use(self, mib, *workspaces):
        async def use():
            for workspace in workspaces:
                self.process(workspace).use(mib)
            for _ in range(200):
                await asyncio.sleep(0.1)
                assert sum(process.mib for process in self.daemon.host.running()) <= BUDGET_MIB

        self.wait(use())


@pytest.fixture
def new_host(fake_database):
    hosts = []
    with skipping_loop() as loop:
        yield lambda **settings: hosts.append(Host(fake_database.parent, loop, **settings)) or hosts[-1]
        hosts[0].wait(hosts[0].daemon.crash())


def test_machines_are_watched_only_once_their_sizes_do_not_fit(new_host):
    host = new_host()
    first = host.open()
    assert host.process(first).limit is None
    workspaces = [first, *(host.open() for _ in range(5))]
    assert [one.residency for one in workspaces] == ["resident"] * 6
    assert [host.process(one).limit.mib for one in workspaces] == [132] * 6


def test_a_machine_that_must_never_park_keeps_its_whole_size(new_host):
    host = new_host()
    reserved, other = host.open(idle_policy="never"), host.open()
    with other.activity.calls.add(None):
        host.use(768, other, reserved)
    assert (reserved.residency, host.process(reserved).mib) == ("resident", 768)
    assert other.residency == "frozen"


def test_a_held_machine_waits_for_a_busy_neighbour_and_can_be_suspended_meanwhile(new_host):
    host = new_host()
    busy, growing = host.open(), host.open()
    with busy.activity.calls.add(None):
        host.use(600, busy)
        host.use(600, growing)
        host.wait(asyncio.sleep(1000))
        assert (busy.residency, growing.residency) == ("resident", "frozen")
        suspend = host.wait(host.daemon.request("suspend", growing.id, "suspend")).operation
        host.wait(suspend.require_success())
        host.use(100, busy)
    assert (growing.state, host.daemon.promised()) == ("suspended", {busy.id})


def test_when_all_are_held_some_hibernate_so_that_each_gets_its_turn(new_host):
    host = new_host()
    workspaces = [host.open() for _ in range(6)]

    async def run_command(workspace):
        with workspace.activity.calls.add(None):
            host.process(workspace).use(700)
            while not (process := host.process(workspace)) or process.mib < 700:
                await asyncio.sleep(0.05)
                assert sum(one.mib for one in host.daemon.host.running()) <= BUDGET_MIB
            process.use(100)

    async def run_all():
        async with asyncio.timeout(600):
            await asyncio.gather(*map(run_command, workspaces))

    host.wait(run_all())
    assert [one.state for one in workspaces] == ["running"] * 6


def test_a_held_machine_with_connections_is_hibernated_only_when_nothing_else_moves(new_host, monkeypatch):
    monkeypatch.setattr(Egress, "has_connections", lambda *_: True)
    host = new_host()
    workspaces = [host.open() for _ in range(4)]
    with contextlib.ExitStack() as at_work:
        for workspace in workspaces:
            at_work.enter_context(workspace.activity.calls.add(None))
        host.use(700, *workspaces)
        assert {one.residency for one in workspaces} == {"frozen"}
        host.wait(asyncio.sleep(30))
        assert "hibernated" in {one.residency for one in workspaces}
