"""Single rules of the core, on the fake runtime."""

import asyncio
import errno
import uuid

import pytest
from fakes.clock import skipping_loop
from fakes.daemon import FakeDaemon
from fakes.faults import Fault
from fakes.runtime import FakeMachine

from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import ForkRequest, OpenRequest


class Core:
    def __init__(self, daemon, loop):
        self.daemon = daemon
        self.wait = loop.run_until_complete
        self.wait(daemon.start())
        opened = self.wait(daemon.request("open", None, "first", OpenRequest(key="key", template="minimal")))
        self.wait(opened.operation.require_success())
        self.workspace = opened.workspace

    def operate(self, name):
        operation = self.wait(self.daemon.request(name, self.workspace.id, uuid.uuid4().hex)).operation
        self.wait(operation.wait_for_end())
        return operation.record


@pytest.fixture
def core(fake_database):
    with skipping_loop() as loop:
        core = Core(FakeDaemon(fake_database.parent), loop)
        yield core
        core.wait(core.daemon.crash())


@pytest.mark.parametrize("request_name", ["suspend", "checkpoint"])
def test_an_awake_machine_is_frozen_once_for_its_image(core, monkeypatch, request_name):
    steps = []

    def recorded(name, method):
        return lambda *arguments, **options: steps.append(name) or method(*arguments, **options)

    for name in ("freeze", "thaw", "save", "copy_to"):
        monkeypatch.setattr(FakeMachine, name, recorded(name, getattr(FakeMachine, name)))
    assert core.operate(request_name).state == "succeeded"
    assert steps == {"suspend": ["freeze", "save"], "checkpoint": ["freeze", "copy_to", "thaw"]}[request_name]


def test_a_machines_error_in_a_suspend_is_not_called_a_failed_start(core):
    core.daemon.host.faults.plan(Fault("runtime fails", 0))
    error = core.operate("suspend").error
    assert (error["code"], error["details"]["reason"]) == ("service_unavailable", "machine_failed")


def test_a_fork_that_fails_names_its_cause_and_not_the_removal_of_its_copy(core, monkeypatch):
    async def copy_to(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(FakeMachine, "copy_to", copy_to)
    monkeypatch.setattr(FakeMachine, "is_quicker_saved", lambda _: asyncio.sleep(0, False))
    forked = core.wait(core.daemon.core.forks.fork(core.workspace, ForkRequest(key="copy"), None))
    core.wait(forked.operation.wait_for_end())
    assert forked.workspace.state == "deleted"
    assert forked.operation.record.error["details"]["reason"] == "host_disk_full"


@pytest.mark.parametrize(
    ("timeout", "raised"),
    [(TimeoutError(errno.ETIMEDOUT, "A visitor's socket"), TimeoutError), (TimeoutError(), KeyvmError)],
)
def test_a_timeout_in_one_call_leaves_the_link_of_the_others_up(core, timeout, raised):
    async def call():
        async with core.daemon.core.access.agent(core.workspace):
            raise timeout

    agent = core.workspace.agent
    with pytest.raises(raised):
        core.wait(call())
    core.wait(asyncio.sleep(1))
    assert agent.is_up
