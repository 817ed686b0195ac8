"""A seeded walk through the forms that a real machine's memory and disk take, none of which may lose either.

KEYVM_TEST_SEED chooses another walk.
"""

import os
import random
import signal

import pytest
from harness import Counter, wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.contract, pytest.mark.timeout(900)]

STEPS = 50
SUMS = "cksum /dev/shm/held data"


class Walk:
    def __init__(self, workspace, seed):
        self.random = random.Random(seed)
        self.workspace = workspace
        self.counter = Counter(workspace)
        self.count = 0
        self.checkpoints = []
        self.sums = workspace.sh(f"touch /dev/shm/held data; {SUMS}")

    def _fill(self, path, mib):
        fill = f"head -c 1M /dev/urandom >seed; for n in $(seq {mib}); do cat seed; done >{path}"
        self.sums = self.workspace.sh(f"{fill}; {SUMS}")

    def change_memory(self):
        self._fill("/dev/shm/held", self.random.choice([1, 150]))

    def change_disk(self):
        self._fill("data", self.random.choice([1, 80]))

    def suspend(self):
        # The second save starts from the form that the first has left.
        for _ in range(2):
            self.workspace.suspend(durable=self.random.random() < 0.5)
            assert self.workspace.resume()["memory_restored"]

    def let_cool(self):
        self.workspace.suspend(durable=True)
        wait_until(lambda: ".zst" in (self.workspace.folder / "seal.json").read_text(), "compression")
        assert self.workspace.resume()["memory_restored"]

    def fork(self):
        self.workspace, other = self.random.sample([self.workspace, self.workspace.fork()], 2)
        assert (self.counter.next(other), other.sh(SUMS)) == (self.count + 1, self.sums)
        other.daemon.finish(other.request("DELETE"))
        self.checkpoints = [one for one in self.checkpoints if one[0] is self.workspace]

    def checkpoint(self):
        self.workspace.result("/snapshot", label=(label := f"at-{self.random.getrandbits(32)}"))
        self.checkpoints.append((self.workspace, label, self.count, self.sums))

    def roll_back(self):
        if self.checkpoints:
            _, label, self.count, self.sums = self.random.choice(self.checkpoints)
            self.workspace.result("/rollback", checkpoint=label)

    def restart_daemon(self):
        daemon = self.workspace.daemon
        daemon.kill(self.random.choice([signal.SIGKILL, signal.SIGTERM]))
        daemon.start()
        if self.workspace.view()["observed_state"] != "running":
            assert self.workspace.resume()["memory_restored"]

    def step(self):
        usual = [self.change_memory, self.suspend, self.fork]
        rare = [self.change_disk, self.let_cool, self.checkpoint, self.roll_back, self.restart_daemon]
        step = self.random.choice(usual * 2 + rare)
        print(step.__name__)
        step()
        self.count += 1
        assert (self.counter.next(self.workspace), self.workspace.sh(SUMS)) == (self.count, self.sums)


def test_processes_and_files_last_through_any_order_of_saves_and_copies(new_daemon):
    workspace = new_daemon(KEYVM_COMPRESS_AFTER_SECONDS=1).open()
    walk = Walk(workspace, int(os.environ.get("KEYVM_TEST_SEED", "0")))
    for _ in range(STEPS):
        walk.step()
