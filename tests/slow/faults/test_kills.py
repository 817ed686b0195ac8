"""The daemon, or else the machines, are killed at each named step of an operation and at random moments."""

import contextlib
import itertools
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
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

    def _machines(self):
        for pid in self._world.daemon.machine_pids("") if self._victim == "machine" else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                yield psutil.Process(pid)

    def strike(self, known=()):
        with self._world.restarting:
            if self._victim == "daemon":
                self._world.daemon.kill()
                self.kills += 1
            elif machines := [one for one in known if one.is_running()] or list(self._machines()):
                for machine in machines:
                    kill_and_wait(machine.pid)
                self.kills += 1

    def aim(self, seconds):
        """Finding a machine takes longer than some operations, so those that exist are found first."""
        known = list(self._machines())
        return lambda: time.sleep(seconds) or self.strike(known)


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
    for _ in itertools.takewhile(lambda _: killer.kills < enough, range(4 * enough)):
        operation, stop = kind(world), threading.Event()
        print("After", seconds := draw.uniform(min(moments), statistics.fmean(sorted(moments)[-2:])), "s")
        with ThreadPoolExecutor() as pool:
            calls = operation.takes_calls and pool.submit(world.keep_calling, stop)
            striking = pool.submit(killer.aim(seconds))
            try:
                outcome = operation.run()
                striking.result()
            finally:
                stop.set()
        assert not calls or calls.result() is None
        check(world, operation, outcome, victim)
    assert killer.kills >= enough
    request.node.user_properties.append(("kills", killer.kills))
