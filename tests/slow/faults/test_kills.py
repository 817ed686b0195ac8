"""The daemon, or else the machines, are killed at each named step of an operation and at random moments."""

import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import kill_and_wait
from slow.faults.operations import OPERATIONS, Build, steps_of

pytestmark = pytest.mark.timeout(3600)
# Random kills make up these numbers. A boot under emulation takes ten times as long as one of gVisor.
LEAST_KILLS = {
    ("gvisor", "daemon"): 20,
    ("gvisor", "machine"): 24,
    ("qemu", "daemon"): 12,
    ("qemu", "machine"): 5,
}
LEAST_RANDOM_KILLS = 2
CASES = [
    pytest.param(
        runtime, victim, kind, 8 if kind is Build else kills, id=f"{runtime}-{victim}-{kind.__name__.lower()}"
    )
    for (runtime, victim), kills in LEAST_KILLS.items()
    for kind in OPERATIONS
    # A build is the same code on both, and takes most of a minute under emulation.
    if (runtime, kind) != ("qemu", Build)
]
assert sum(case.values[-1] for case in CASES) >= 500


class Killer:
    def __init__(self, world, victim):
        self._world, self._victim = world, victim
        self.kills = 0

    def strike(self):
        daemon = self._world.daemon
        with self._world.restarting:
            if self._victim == "daemon":
                daemon.kill()
                self.kills += 1
            elif pids := daemon.machine_pids(""):
                for pid in pids:
                    kill_and_wait(pid)
                self.kills += 1

    def strike_after(self, seconds):
        time.sleep(seconds)
        self.strike()


def check(world, operation, outcome, victim):
    world.revive()
    succeeded = not outcome or outcome["state"] == "succeeded"
    assert succeeded or (victim == "machine" and outcome["error"]["code"] != "internal_error"), outcome
    operation.check(succeeded, may_lose_memory=victim == "machine")
    world.check_for_leaks()
    world.check_log(*(["keyvm.runtimes.contract.MachineError"] if victim == "machine" else []))


@pytest.mark.parametrize(("runtime", "victim", "kind", "least"), CASES)
def test_nothing_is_lost(new_world, points, request, runtime, victim, kind, least):
    world = new_world(runtime)
    killer, draw, moments = Killer(world, victim), random.Random(request.node.name), []
    for step in steps_of(kind, world, points):
        print("At", step)
        operation, before = kind(world), killer.kills
        points.arm(step, killer.strike)
        outcome = operation.run()
        if killer.kills > before:
            moments.append(points.seconds_to_step)
        points.arm()
        check(world, operation, outcome, victim)

    enough = max(least, killer.kills + LEAST_RANDOM_KILLS)
    while killer.kills < enough:
        operation, stop = kind(world), threading.Event()
        print("After", seconds := draw.uniform(min(moments), statistics.fmean(sorted(moments)[-2:])), "s")
        with ThreadPoolExecutor() as pool:
            calls = operation.takes_calls and pool.submit(world.keep_calling, stop)
            striking = pool.submit(killer.strike_after, seconds)
            try:
                outcome = operation.run()
                striking.result()
            finally:
                stop.set()
        assert not calls or calls.result() is None
        check(world, operation, outcome, victim)
    request.node.user_properties.append(("kills", killer.kills))
