"""How admission counts, holds and evicts machines, on the fake runtime. Each holds 100 MiB at first."""

import asyncio
import contextlib
import uuid
from types import SimpleNamespace

import psutil
import pytest
from fakes.clock import skipping_loop
from fakes.daemon import FakeDaemon

from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import OpenRequest
from keyvm.protocol import methods
from keyvm.workspaces.machine.egress import Egress

BUDGET_MIB = 1000


class Host:
    def __init__(self, home, loop, budget_mib=BUDGET_MIB):
        self.daemon = FakeDaemon(home, host_memory_mib=budget_mib, freeze_after_seconds=3600)
        self.budget_mib = budget_mib
        self.loop = loop
        self.wait = loop.run_until_complete
        self.wait(self.daemon.start())

    def open(self, **fields):
        key = uuid.uuid4().hex
        request = OpenRequest(key=key, template="minimal", caps={"memory_mib": 768}, **fields)
        opened = self.wait(self.daemon.request("open", None, key, request))
        self.wait(asyncio.wait_for(opened.operation.require_success(), 60))
        return opened.workspace

    def process(self, workspace):
        return self.daemon.host.process_in(workspace.folder)

    def use(self, mib, *workspaces, **how):
        async def use():
            for workspace in workspaces:
                self.process(workspace).use(mib, **how)
            for _ in range(200):
                await asyncio.sleep(0.1)
                assert self.taken_mib() <= self.budget_mib

        self.wait(use())

    def leave_free(self, monkeypatch, mib):
        """Have the host leave this much to the machines, or what `free_mib` is set to later."""
        self.free_mib = mib

        def memory():
            return SimpleNamespace(available=self.free_mib - self.taken_mib() << 20)

        monkeypatch.setattr(psutil, "virtual_memory", memory)
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))

    def taken_mib(self):
        return sum(process.mib for process in self.daemon.host.running())

    def run_commands(self, mib, workspaces, most_mib=None, **how):
        """Have all take this much at once and give it back. Return the processes that each went through."""

        async def run_command(workspace):
            with workspace.activity.calls.add(None):
                self.process(workspace).use(mib, **how)
                processes = {self.process(workspace)}
                while not (process := self.process(workspace)) or process.mib < mib:
                    processes.add(process)
                    await asyncio.sleep(0.05)
                    assert self.taken_mib() <= (most_mib or self.budget_mib)
                await asyncio.sleep(1)
                process.use(100)
            return len({*processes, process} - {None})

        async def run_all():
            async with asyncio.timeout(600):
                return await asyncio.gather(*map(run_command, workspaces))

        return self.wait(run_all())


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
    assert [host.process(one).limit.stop_at for one in workspaces] == [132] * 6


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


def test_when_all_are_held_some_hibernate_but_not_in_circles(new_host):
    host = new_host()
    workspaces = [host.open() for _ in range(6)]
    processes = sorted(host.run_commands(700, workspaces))
    assert (processes[0], 1 < processes[-1] < len(workspaces)) == (1, True), processes
    assert [one.state for one in workspaces] == ["running"] * 6


def test_room_is_kept_for_one_to_finish_so_that_no_connection_is_cut(new_host, monkeypatch):
    monkeypatch.setattr(Egress, "has_connections", lambda *_: True)
    host = new_host(budget_mib=3000)
    assert host.run_commands(700, [host.open() for _ in range(12)]) == [1] * 12


def test_room_that_a_machine_has_stopped_growing_into_goes_to_the_others(new_host):
    host = new_host()
    first, second = host.open(), host.open()
    with first.activity.calls.add(None), second.activity.calls.add(None):
        host.use(420, first, second)
    assert [(one.residency, host.process(one).mib) for one in (first, second)] == [("resident", 420)] * 2


def test_a_machine_whose_memory_rises_and_falls_does_not_keep_room_from_the_others(new_host):
    host = new_host()
    growing, swinging = host.open(), host.open()

    async def swing():
        for mib in [480, 420] * 25:
            host.process(swinging).use(mib)
            await asyncio.sleep(1)

    with swinging.activity.calls.add(None), growing.activity.calls.add(None):
        swings = host.loop.create_task(swing())
        host.wait(asyncio.sleep(1))
        host.use(340, growing)
        assert (growing.residency, host.process(growing).mib, swings.done()) == ("resident", 340, False)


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
        cut = [one for one in workspaces if one.residency == "hibernated"]
    assert all("cut its network connections" in one.notices.take()[0] for one in cut)


def test_a_call_outlasts_any_number_of_hibernations_but_not_a_guest_that_breaks_its_link(new_host):
    host = new_host()
    workspace = host.open()
    drops = []

    def ask_despite(drop):
        async def question(agent):
            if len(drops) < 10:
                drops.append(await drop(agent))
            return await agent.call(methods.PING({}))

        drops.clear()
        host.wait(host.daemon.core.access.ask(workspace, question))

    async def break_link(agent):
        agent.close()

    ask_despite(lambda _: workspace.run(lambda turn: turn.machine.hibernate()))
    assert len(drops) == 10
    with pytest.raises(KeyvmError, match="keeps breaking its link"):
        ask_despite(break_link)


def test_a_machine_has_its_limit_before_its_agent_answers_and_keeps_it_through_a_pause(new_host):
    host = new_host()
    workspace, _ = host.open(), host.open()
    host.wait(workspace.run(lambda turn: turn.machine.hibernate()))
    host.open()

    async def limits_during(step):
        seen = []
        stepping = asyncio.create_task(workspace.run(step))
        while not stepping.done():
            if workspace.machine:
                limit = host.process(workspace).limit
                seen.append((limit.mib, limit.stop_at))
            await asyncio.sleep(0)
        return list(dict.fromkeys(seen))

    still, changing, awake = (156, None), (156, 156), (156, 132)
    assert host.wait(limits_during(lambda turn: turn.machine.wake()))[:2] == [still, changing]
    assert host.wait(limits_during(lambda turn: turn.machine.freeze())) == [awake, changing]
    assert host.process(workspace).limit.stop_at is None


def test_a_machine_is_held_when_other_programs_have_taken_the_hosts_memory(new_host, monkeypatch):
    host = new_host()
    host.leave_free(monkeypatch, 2000)
    _, growing = host.open(), host.open()
    host.free_mib = 800
    with growing.activity.calls.add(None):
        host.use(700, growing)
        assert (growing.residency, host.taken_mib() <= 800 - 384) == ("frozen", True)
        host.free_mib = 2000
        host.use(700, growing)
        assert (growing.residency, host.process(growing).mib) == ("resident", 700)


def test_a_watched_machine_gets_its_whole_size_when_it_must_never_park(new_host):
    host = new_host()
    _, workspace = host.open(), host.open()
    assert host.process(workspace).limit
    host.wait(host.daemon.core.policies.set_idle_policy(workspace, "never"))
    host.wait(asyncio.sleep(5))
    assert host.process(workspace).limit is None


@pytest.fixture
def stalled(new_host):
    """This is a host whose budget a busy workspace has filled, and a workspace in one long system call."""
    host = new_host()
    busy, reading = host.open(), host.open()
    with busy.activity.calls.add(None):
        host.use(600, busy)
        host.use(600, reading, in_one_call=True)
        yield host, busy, reading


def test_a_machine_that_cannot_pause_stays_stopped_until_there_is_room(stalled, caplog):
    host, busy, reading = stalled
    process = host.process(reading)
    host.wait(asyncio.sleep(300))
    assert (reading.residency, process.is_in_call, host.taken_mib() <= BUDGET_MIB) == ("frozen", True, True)
    with pytest.raises(KeyvmError) as refused:
        host.wait(host.daemon.core.access.send(reading, methods.PING({})))
    host.use(100, busy)
    assert (refused.value.reason, reading.residency, process.mib) == ("host_capacity", "resident", 600)
    assert not caplog.records


@pytest.mark.parametrize("kind", ["suspend", "checkpoint"])
def test_an_operation_on_a_stalled_machine_borrows_only_what_the_host_has(stalled, monkeypatch, kind):
    host, busy, reading = stalled
    process = host.process(reading)
    host.leave_free(monkeypatch, 1370)
    operation = host.wait(host.daemon.request(kind, reading.id, kind)).operation
    host.wait(asyncio.sleep(300))
    assert (operation.is_live, BUDGET_MIB < host.taken_mib() <= 1370 - 192) == (True, True)
    host.free_mib = 3000
    host.wait(operation.require_success())
    assert (process.mib, busy.residency) == (600, "resident")


def test_a_stalled_machine_can_be_deleted(stalled):
    host, busy, reading = stalled
    process = host.process(reading)
    host.wait(host.wait(host.daemon.request("delete", reading.id, "delete")).operation.require_success())
    host.wait(asyncio.sleep(5))
    assert (process.is_in_call, host.daemon.promised()) == (True, {busy.id})


def test_a_wake_is_not_given_up_while_its_machine_is_stalled(new_host, monkeypatch):
    host = new_host()
    _, workspace = host.open(), host.open()
    host.wait(workspace.run(lambda turn: turn.machine.freeze()))
    host.leave_free(monkeypatch, 600)
    process = host.process(workspace)
    host.use(600, workspace, in_one_call=True)
    process.is_hung = True
    waking = host.loop.create_task(workspace.run(lambda turn: turn.machine.wake()))
    host.wait(asyncio.sleep(300))
    assert (waking.done(), process.mib < 400) == (False, True)
    process.is_hung = False
    host.free_mib = 3000
    host.wait(waking)


def test_machines_that_all_stall_finish_with_one_loan_at_a_time(new_host):
    host = new_host()
    workspaces = [host.open() for _ in range(6)]
    host.run_commands(700, workspaces, BUDGET_MIB + 700, in_one_call=True)
    assert [one.state for one in workspaces] == ["running"] * 6


def test_machines_that_fill_the_host_leave_room_for_one_to_finish_its_call(new_host, monkeypatch):
    host = new_host(budget_mib=4000)
    host.leave_free(monkeypatch, 4000)
    workspaces = []
    with contextlib.ExitStack() as at_work:
        with contextlib.suppress(TimeoutError):
            for _ in range(30):
                workspaces.append(host.open())
                at_work.enter_context(workspaces[-1].activity.calls.add(None))
        assert 15 < len(workspaces) < 30
        host.run_commands(700, workspaces, 4000 - 128, in_one_call=True)


def test_a_machine_whose_link_is_down_stalls_like_any_other(new_host):
    host = new_host()
    busy, reading = host.open(), host.open()
    with busy.activity.calls.add(None):
        host.use(700, busy)
        host.wait(reading.run(close_link))
        host.use(600, reading, in_one_call=True)
        suspend = host.wait(host.daemon.request("suspend", reading.id, "suspend")).operation
        host.wait(asyncio.wait_for(suspend.require_success(), 300))


async def close_link(turn):
    turn.workspace.agent.close()
