"""Runs in the lab: `before` works until the power goes, and `after` checks what it had been told."""

import itertools
import json
import sys
from pathlib import Path

from harness import Counter, Daemon

HOME = Path.home() / "power-cut"
# With such a file, a copy on qemu first splits the disk, and one on gvisor begins while the guest runs.
LARGE = "yes | head -c 70M"


def before():
    daemon = Daemon(HOME).start()
    durable, resumed, awake = map(daemon.open, ("durable", "resumed", "awake"))
    for workspace in (durable, resumed):
        assert Counter(workspace).next() == 1
        workspace.sh("echo unsynced >by-command")
        assert workspace.suspend(durable=True)["durable"]
    awake.sh(f"{LARGE} >first; sync", timeout_ms=600_000)
    awake.result("/snapshot", label="good")
    awake.sh(f"{LARGE} >second; sync", timeout_ms=600_000)
    resumed.resume()
    for number in itertools.count():
        for workspace in (resumed, awake):
            workspace.write(f"written/{number}", b"whole", create_parents=True)
        awake.sh(f"echo {number} >>ran; sync ran .")
        print("acknowledged", number, flush=True)
        if number == 3:
            # The power goes while this is under way.
            awake.request("POST", "/fork", json={"key": "copy"})
            print("ready for the cut", flush=True)


def after(last):
    daemon, numbers = Daemon(HOME).start(), [str(number) for number in range(last + 1)]
    try:
        # The fork is finished first, since two boots at once are too much for the lab.
        copy, durable, resumed, awake = map(daemon.open, ("copy", "durable", "resumed", "awake"))
        assert durable.reply["operation"]["result"]["memory_restored"]
        assert durable.sh("echo count >/tmp/ask; cat /tmp/answer") == "2"
        assert [one.sh("cat by-command") for one in (durable, resumed)] == ["unsynced"] * 2
        for workspace in (resumed, awake):
            assert '"cold_boot_reason": "host_lost"' in json.dumps(workspace.json("GET", "/operations"))
            assert workspace.sh(f"cd written; cat {' '.join(numbers)}") == "whole" * len(numbers)
        assert awake.sh("cat ran").split() in (numbers, [*numbers, str(last + 1)])
        assert copy.sh("cat ran").split()[:4] == numbers[:4]
        for workspace in (awake, copy):
            workspace.sh(f"{LARGE} | cmp - first && cmp first second", timeout_ms=600_000)
        assert awake.result("/rollback", checkpoint="good")["memory_restored"]
        awake.sh(f"{LARGE} | cmp - first && test ! -e second", timeout_ms=600_000)
    finally:
        daemon.tear_down()


before() if sys.argv[1] == "before" else after(int(sys.argv[2]))
