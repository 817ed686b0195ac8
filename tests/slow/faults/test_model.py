"""Several clients at once, between crashes, against dictionaries that say what each key must hold."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from client.support import client_of, kill_machine, sh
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

pytestmark = pytest.mark.timeout(3600)
CLIENTS, MOST_KEYS = 3, 3
CALLS = ("write", "append", "command", "read", "suspend", "resume", "reopen")
choices = st.integers(0, MOST_KEYS - 1)


class Workspaces(RuleBasedStateMachine):
    """A key's model is the set of marks that were acknowledged, each a file or a line of its log."""

    def __init__(self, daemon):
        super().__init__()
        self.daemon, self.clients = daemon, [client_of(daemon) for _ in range(CLIENTS)]
        self.marks, self.checkpoints, self.has_memory = {}, {}, {}

    def teardown(self):
        for client in self.clients:
            client.close()
        self.daemon.delete_workspaces()

    def choose(self, number):
        return list(self.marks)[number % len(self.marks)]

    def handle(self, key):
        return self.clients[0].get(key)

    def make(self):
        key = uuid.uuid4().hex
        with ThreadPoolExecutor() as pool:
            opened = list(
                pool.map(lambda client: client.open(key, template="minimal", memory_mib=512), self.clients)
            )
        assert (len({one.id for one in opened}), sum(one.created for one in opened)) == (1, 1)
        sh(opened[0], "mkdir marks; touch log; sync; sleep 9999 >/dev/null 2>&1 &")
        self.marks[key], self.has_memory[key] = set(), True

    @initialize()
    def begin(self):
        self.make()

    @precondition(lambda self: len(self.marks) < MOST_KEYS)
    @rule()
    def open(self):
        self.make()

    def call(self, client, kind, key):
        workspace, mark = client.get(key), uuid.uuid4().hex
        match kind:
            case "write":
                workspace.files.write(f"marks/{mark}", "")
            case "append":
                workspace.files.write("log", f"{mark}\n", append=True)
            case "command":
                sh(workspace, f"sleep .1; echo {mark} >>log; sync log")
            case "read":
                earlier = set(self.marks[key])
                found = {one.name for one in workspace.files.list("marks").entries}
                assert earlier <= found | set(workspace.files.read("log").data.decode().split())
            case "reopen":
                assert not client.open(key).created
            case _:
                getattr(workspace, kind)()
        if kind in CALLS[:3]:
            self.marks[key].add(mark)

    @rule(
        plans=st.lists(
            st.lists(st.tuples(st.sampled_from(CALLS), choices), min_size=1, max_size=3),
            min_size=CLIENTS,
            max_size=CLIENTS,
        ),
        forks=st.booleans(),
        number=choices,
    )
    def call_at_once(self, plans, forks, number):
        def follow(client, plan):
            for kind, choice in plan:
                self.call(client, kind, keys[choice % len(keys)])

        keys, source = list(self.marks), self.choose(number)
        earlier = set(self.marks[source])
        with ThreadPoolExecutor() as pool:
            following = pool.map(follow, self.clients, plans)
            copy = self.handle(source).fork(uuid.uuid4().hex) if forks and len(keys) < MOST_KEYS else None
            list(following)
        if copy:
            # A command that was copied while it slept ends in the copy too.
            sh(copy, "while pgrep -f '^bash -lc sleep .1' >/dev/null; do sleep .05; done; sync")
            found = set(sh(copy, "ls marks; cat log").split())
            assert earlier <= found <= self.marks[source]
            self.marks[copy.key], self.has_memory[copy.key] = found, self.has_memory[source]

    @rule(number=choices)
    def checkpoint(self, number):
        self.handle(key := self.choose(number)).checkpoint("slot")
        self.checkpoints[key] = set(self.marks[key]), self.has_memory[key]

    @precondition(lambda self: self.checkpoints)
    @rule(number=choices)
    def roll_back(self, number):
        key = list(self.checkpoints)[number % len(self.checkpoints)]
        self.handle(key).rollback("slot")
        self.marks[key], self.has_memory[key] = set(self.checkpoints[key][0]), self.checkpoints[key][1]

    @precondition(lambda self: len(self.marks) > 1)
    @rule(number=choices)
    def delete(self, number):
        self.handle(key := self.choose(number)).delete()
        del self.marks[key]
        self.checkpoints.pop(key, None)

    @rule(number=choices)
    def kill_a_machine(self, number):
        workspace = self.clients[0].open(key := self.choose(number), idle_policy="never")
        sh(workspace, "true")
        kill_machine(self.daemon, workspace.id)
        assert workspace.resume().result.memory_restored is False
        workspace.set_idle_policy("adaptive")
        self.has_memory[key] = False

    @rule()
    def kill_the_daemon(self):
        self.daemon.kill()
        self.daemon.start()

    @invariant()
    def agrees_with_the_model(self):
        assert {one.workspace_key for one in self.clients[0].list_workspaces().data} == set(self.marks)
        for key, marks in self.marks.items():
            found = sh(self.handle(key), "pgrep -cfx 'sleep 9999'; ls marks; cat log").split()
            assert (found[0], sorted(found[1:])) == (str(int(self.has_memory[key])), sorted(marks))


def test_the_daemon_does_as_its_model(new_world):
    daemon = new_world("auto", KEYVM_FREEZE_AFTER_SECONDS=0.05, KEYVM_HIBERNATE_AFTER_SECONDS=0.4).daemon
    options = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(
        lambda: Workspaces(daemon), settings=settings(max_examples=10, stateful_step_count=12, **options)
    )
