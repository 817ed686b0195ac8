"""Random requests on the fake runtime, with faults of the store and of the machine, and restarts.

A workspace's model is what it has acknowledged: the files written, the commands that are in its memory,
and its labels.
"""

import asyncio
import contextlib
import copy
import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from fakes.clock import skipping_loop
from fakes.daemon import FakeDaemon
from fakes.faults import CRASH, OF_THE_MACHINE, OF_THE_STORE, Fault
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from keyvm.common.errors import KeyvmError
from keyvm.models.checkpoints import MAX_REPLACED
from keyvm.models.commands import RunRequest
from keyvm.models.sizes import ResizeRequest
from keyvm.models.workspaces import ForkRequest, OpenRequest
from keyvm.protocol.link import LinkDownError

EXAMPLES = int(os.environ.get("KEYVM_TEST_EXAMPLES", 20))
MOST_KEYS = 3
# Two workspaces fit, so that a third has to make room.
BUDGET_MIB = 1280
MEMORY_LOSERS = ("machine dies", "machine hangs", "runtime fails")

numbers = st.integers(0, MOST_KEYS - 1)
KINDS = [*OF_THE_STORE, *OF_THE_MACHINE, CRASH]
# A request has a few writes, some more steps of the runtime, and both are places for a crash.
faults = st.sampled_from(
    [None] * 10
    + [Fault(kind, after) for kind in OF_THE_STORE for after in range(4)]
    + [Fault(kind, after) for kind in OF_THE_MACHINE for after in range(5)]
    + [Fault(CRASH, after) for after in range(14)]
)


@dataclass
class State:
    """What a checkpoint or a fork copies."""

    files: dict = field(default_factory=dict)
    commands: list = field(default_factory=list)
    may_have_lost_memory: bool = False


@dataclass
class Model:
    id: str
    key: str
    state: State = field(default_factory=State)
    labels: dict = field(default_factory=dict)
    checkpoints: dict = field(default_factory=dict)
    was_told: bool = False

    def keep(self, checkpoint_id, state):
        """Older checkpoints may have been replaced, and of those only so many are kept."""
        self.checkpoints = dict([*self.checkpoints.items(), (checkpoint_id, state)][-MAX_REPLACED:])


class CrashedError(Exception):
    pass


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, parent, database):
        super().__init__()
        self.stack = contextlib.ExitStack()
        home = Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        shutil.copy(database, home)
        self.loop = self.stack.enter_context(skipping_loop())
        self.daemon = FakeDaemon(home, host_memory_mib=BUDGET_MIB)
        self.faults = self.daemon.host.faults
        self.models = []
        self.strikes = 0
        self.names = (f"n{number}" for number in itertools.count())
        self.wait(self.daemon.start())

    def teardown(self):
        with self.stack:
            self.wait(self.daemon.crash())

    def wait(self, work):
        return self.loop.run_until_complete(work)

    def choose(self, number):
        return self.models[number % len(self.models)]

    def workspace(self, model):
        workspace = self.wait(self.daemon.find(model.key))
        assert workspace.id == model.id
        return workspace

    def under(self, fault, work):
        """Do the work while the fault may strike. After a crash, the next daemon is running."""

        async def until_crash():
            waits = [asyncio.ensure_future(work), asyncio.ensure_future(self.faults.crashed.wait())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            waits[1].cancel()
            if self.faults.crashed.is_set():
                raise CrashedError
            return waits[0].result()

        self.faults.plan(fault)
        try:
            return self.wait(until_crash())
        finally:
            self.has_struck = self.faults.has_struck
            self.strikes += self.has_struck
            self.faults.plan(None)
            if self.has_struck and fault.kind in MEMORY_LOSERS:
                # Making room may have brought the fault to any of them.
                for model in self.models:
                    model.state.may_have_lost_memory = True
            for process in self.daemon.host.running():
                if process.is_hung:
                    self.loop.call_soon(process.end)
            self.wait(asyncio.sleep(0))
            if self.faults.crashed.is_set():
                self.wait(self.daemon.crash())
                self.wait(self.daemon.start())

    def request(self, name, model, fault=None, argument=None):
        """Return the outcome, or None if it was refused. A client sends it again after a crash."""
        key = next(self.names)

        async def send():
            outcome = await self.daemon.request(name, model and model.id, key, argument)
            if outcome.operation:
                await outcome.operation.wait_for_end()
            return outcome

        try:
            outcome = self.under(fault, send())
        except CrashedError:
            outcome = self.wait(send())
        except KeyvmError:
            if not self.has_struck:
                raise
            return None
        operation = outcome.operation and outcome.operation.record
        if operation and operation.state != "succeeded":
            assert self.has_struck, operation.error
            assert operation.error["code"] != "internal_error", operation.error
        elif operation and model and name != "fork" and operation.result.get("memory_restored") is False:
            model.was_told = True
        return outcome

    @staticmethod
    def succeeded(outcome):
        return bool(outcome) and (not outcome.operation or outcome.operation.record.state == "succeeded")

    def check(self, model):
        """It has every acknowledged file, and its memory unless a fault took that and it said so."""
        self.request("resume", model)
        workspace = self.workspace(model)
        command = RunRequest(session_id=next(self.names), argv=["true"])
        try:
            reply = self.wait(self.daemon.run(workspace, command))
        except KeyvmError as error:
            # Only a call finds out that a parked workspace's memory is gone.
            if error.code != "workspace_not_running" or not model.state.may_have_lost_memory:
                raise
            return self.check(model)
        process = self.daemon.host.process_in(workspace.folder)
        files = process.files()
        assert {path: files.get(path) for path in model.state.files} == model.state.files
        if set(model.state.commands) <= set(process.memory["sessions"]):
            assert set(model.state.commands) <= set(files.get("log", "").split())
        else:
            assert model.state.may_have_lost_memory
            assert model.was_told or reply.notices
            model.state.commands = []
        model.state.may_have_lost_memory = model.was_told = False
        return None

    @initialize()
    def begin(self):
        self.open(None)
        self.command(0, None)

    @precondition(lambda self: len(self.models) < MOST_KEYS)
    @rule(fault=faults)
    def open(self, fault):
        request = OpenRequest(key=next(self.names), template="minimal", caps={"memory_mib": 512})
        if outcome := self.request("open", None, fault, request):
            self.models.append(Model(outcome.workspace.id, request.key))
            assert self.succeeded(self.request("open", None, None, request))

    @precondition(lambda self: self.models)
    @rule(number=numbers, fault=faults)
    def write(self, number, fault):
        model, path = self.choose(number), next(self.names)
        self.check(model)
        with contextlib.suppress(KeyvmError, LinkDownError, CrashedError):
            self.under(fault, self.daemon.write(self.workspace(model), path, path))
            model.state.files[path] = path
            return
        assert self.has_struck

    @precondition(lambda self: self.models)
    @rule(number=numbers, fault=faults)
    def command(self, number, fault):
        model, name = self.choose(number), next(self.names)
        self.check(model)
        request = RunRequest(session_id=name, argv=[f"append log {name}"])
        with contextlib.suppress(KeyvmError, CrashedError):
            self.under(fault, self.daemon.run(self.workspace(model), request))
        self.check(model)
        if self.wait(self.daemon.run(self.workspace(model), request)).session.state == "exited":
            model.state.commands.append(name)

    @precondition(lambda self: self.models)
    @rule(number=numbers, name=st.sampled_from(["suspend", "resume"]), fault=faults)
    def suspend_or_resume(self, number, name, fault):
        model = self.choose(number)
        # An earlier fault may have left the workspace failed, and then there is nothing to suspend.
        name = "resume" if self.workspace(model).state == "failed" else name
        if self.succeeded(self.request(name, model, fault)) and not self.has_struck:
            assert self.workspace(model).state == {"suspend": "suspended", "resume": "running"}[name]

    @precondition(lambda self: self.models)
    @rule(number=numbers, names=st.lists(st.sampled_from(["suspend", "resume", "checkpoint"]), max_size=4))
    def request_at_once(self, number, names):
        model = self.choose(number)
        self.check(model)

        async def send(name):
            operation = (await self.daemon.request(name, model.id, next(self.names))).operation
            await (operation.require_success() if operation else asyncio.sleep(0))

        async def send_all():
            await asyncio.gather(*map(send, names))

        self.wait(send_all())

    @precondition(lambda self: 0 < len(self.models) < MOST_KEYS)
    @rule(number=numbers, fault=faults)
    def fork(self, number, fault):
        source, key = self.choose(number), next(self.names)
        if source.state.may_have_lost_memory:
            self.check(source)
        outcome = self.request("fork", source, fault, ForkRequest(key=key))
        if outcome and outcome.workspace.state != "deleted":
            result = outcome.operation.record.result or {}
            model = Model(outcome.workspace.id, key, copy.deepcopy(source.state), source.labels)
            model.was_told = result.get("memory_restored") is False
            self.models.append(model)

    @precondition(lambda self: self.models)
    @rule(number=numbers, name=st.sampled_from("ab"), fault=faults)
    def checkpoint(self, number, name, fault):
        model = self.choose(number)
        if model.state.may_have_lost_memory:
            self.check(model)
        if self.succeeded(outcome := self.request("checkpoint", model, fault, name)):
            model.keep(outcome.operation.id, copy.deepcopy(model.state))

    @precondition(lambda self: self.models)
    @rule(number=numbers, choice=st.integers(0, 3), fault=faults)
    def roll_back_or_reset(self, number, choice, fault):
        model = self.choose(number)
        if model.state.may_have_lost_memory:
            self.check(model)
        if choice and model.checkpoints:
            checkpoint_id = list(model.checkpoints)[choice % len(model.checkpoints)]
            state = copy.deepcopy(model.checkpoints[checkpoint_id])
            outcome = self.request("rollback", model, fault, checkpoint_id)
        else:
            state = State()
            outcome = self.request("reset", model, fault)
        if self.succeeded(outcome):
            model.keep(outcome.operation.record.result["recovery_checkpoint_id"], model.state)
            state.may_have_lost_memory |= model.state.may_have_lost_memory
            model.state = state

    @precondition(lambda self: self.models)
    @rule(number=numbers, mib=st.sampled_from([256, 512, 640]), fault=faults)
    def resize(self, number, mib, fault):
        model = self.choose(number)
        self.check(model)
        before = self.workspace(model).record.memory_mib
        outcome = self.request("resize", model, fault, ResizeRequest(memory_mib=mib))
        assert self.workspace(model).record.memory_mib == (mib if self.succeeded(outcome) else before)

    @precondition(lambda self: self.models)
    @rule(number=numbers, fails=st.booleans())
    def label(self, number, fails):
        model, labels = self.choose(number), {"name": next(self.names)}
        with pytest.raises(KeyvmError) if fails else contextlib.nullcontext():
            fault = Fault("store is down", 0) if fails else None
            self.under(fault, self.daemon.set_labels(self.workspace(model), labels))
        model.labels = model.labels if fails else labels

    @precondition(lambda self: self.models)
    @rule(number=numbers, fault=faults)
    def delete(self, number, fault):
        model = self.choose(number)
        if self.request("delete", model, fault):
            self.models.remove(model)
            assert self.wait(self.daemon.find(model.key)) is None

    @rule(seconds=st.sampled_from([6, 70]), fault=faults)
    def stay_idle(self, seconds, fault):
        with contextlib.suppress(CrashedError):
            self.under(fault, asyncio.sleep(seconds))

    @precondition(lambda self: self.models)
    @rule(number=numbers)
    def kill_machine(self, number):
        model = self.choose(number)
        if process := self.daemon.host.process_in(self.workspace(model).folder):
            model.state.may_have_lost_memory = True
            self.loop.call_soon(process.end)

    @precondition(lambda self: self.models)
    @rule(number=numbers, share=st.sampled_from([0.4, 1]), fault=faults)
    def use_memory(self, number, share, fault):
        workspace = self.workspace(self.choose(number))

        async def use(process):
            process.use(int(256 * share))
            await asyncio.sleep(1)

        if process := self.daemon.host.process_in(workspace.folder):
            with contextlib.suppress(CrashedError):
                self.under(fault, use(process))

    @rule(is_clean=st.booleans())
    def restart(self, is_clean):
        if is_clean:
            assert (self.wait(self.daemon.stop()), self.daemon.host.running()) == ([], [])
        self.wait(self.daemon.crash())
        self.wait(self.daemon.start())

    @precondition(lambda self: self.models)
    @rule(number=numbers)
    def look(self, number):
        self.check(self.choose(number))

    @invariant()
    def store_memory_and_host_agree(self):
        self.wait(asyncio.sleep(3))
        daemon = self.daemon
        stored = {record.id: record for record in self.wait(daemon.stored())}
        assert stored.keys() == {model.id for model in self.models}
        for model in self.models:
            workspace = self.workspace(model)
            assert stored[model.id].labels == workspace.record.labels == model.labels
            assert stored[model.id].desired_state == workspace.record.desired_state
            assert all(one.completed_at for one in self.wait(daemon.operations_of(workspace)))
            assert model.checkpoints.keys() <= {one.id for one in self.wait(daemon.checkpoints(workspace))}
            assert workspace.state in ("running", "suspended", "failed")
        running = {process.folder.name for process in daemon.host.running()}
        assert running == daemon.promised()
        assert daemon.most_memory_mib() <= BUDGET_MIB
        assert {folder.name for folder in daemon.home.machines.iterdir()} <= stored.keys()
        assert set(daemon.host.runs.values()) <= {1}


@pytest.fixture
def new_run(tmp_path, fake_database):
    return lambda: Lifecycle(tmp_path, fake_database)


def test_no_fault_loses_a_write_runs_a_command_twice_or_takes_memory_in_silence(new_run):
    # A run is a few dozen steps, which is short enough to read without shrinking.
    options = settings(
        max_examples=EXAMPLES,
        stateful_step_count=20,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(new_run, settings=options)


STARTS = {
    "awake": lambda run: None,
    "hibernated": lambda run: run.stay_idle(70, None),
    "suspended": lambda run: run.suspend_or_resume(0, "suspend", None),
    "killed": lambda run: run.kill_machine(0),
}
STEPS = {
    "open": lambda run, fault: run.open(fault),
    "command": lambda run, fault: run.command(0, fault),
    "suspend": lambda run, fault: run.suspend_or_resume(0, "suspend", fault),
    "resume": lambda run, fault: run.suspend_or_resume(0, "resume", fault),
    "fork": lambda run, fault: run.fork(0, fault),
    "checkpoint": lambda run, fault: run.checkpoint(0, "a", fault),
    "rollback": lambda run, fault: run.roll_back_or_reset(0, 1, fault),
    "reset": lambda run, fault: run.roll_back_or_reset(0, 0, fault),
    "resize": lambda run, fault: run.resize(0, 640, fault),
    "delete": lambda run, fault: run.delete(0, fault),
    "park": lambda run, fault: run.stay_idle(70, fault),
}


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step", STEPS)
def test_the_same_holds_for_each_fault_at_each_step_of_each_request(new_run, step, kind):
    for start in STARTS:
        for after in itertools.count():
            print(start, after)
            run = new_run()
            try:
                run.begin()
                run.checkpoint(0, "a", None)
                run.write(0, None)
                run.command(0, None)
                STARTS[start](run)
                run.store_memory_and_host_agree()
                STEPS[step](run, Fault(kind, after))
                has_struck = run.strikes
                run.store_memory_and_host_agree()
                for model in run.models:
                    run.check(model)
                run.restart(is_clean=True)
                for model in run.models:
                    run.check(model)
            finally:
                run.teardown()
            if not has_struck:
                break
