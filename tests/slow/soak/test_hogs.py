"""One workspace takes all that it can. Its agent answers, and its neighbour loses nothing."""

import shutil

import pytest
from harness import Counter, wait_until
from namespaces import in_namespaces

RESERVE_MIB = 512
HOGS = {
    "forks": "bomb() { bomb | bomb & }; bomb 2>/dev/null; sleep 600",
    "memory": "python3 -c 'held = []\nwhile True: held.append(b\"x\" * (8 << 20))'",
    "disk": "yes >filler",
}


@pytest.mark.parametrize("hog", HOGS)
@pytest.mark.parametrize("runtime", ["gvisor", "qemu"])
@in_namespaces
def test_a_hog_harms_only_itself(request, new_daemon, runtime, hog):
    daemon = new_daemon(start=False, KEYVM_RUNTIME=runtime, KEYVM_DISK_RESERVE_MIB=RESERVE_MIB)
    # Should the guest's own limit fail, the host is not to pay for it.
    daemon.launcher = ["prlimit", "--nproc=12000"]
    size = {"caps": {"memory_mib": 512, "cpu_millis": 1000}, "idle_policy": "never"}
    greedy, neighbour = daemon.start().open(**size), daemon.open(**size)
    counter, session, notices = Counter(neighbour), greedy.start(HOGS[hog]), []
    for count in range(1, 9 if hog == "forks" else 200):
        read = greedy.read_output(session, wait_ms=2000)
        state, notices = read["session"], notices + read["notices"]
        greedy.json("GET", "/files/stat", params={"path": "/etc/hostname"})
        neighbour.write("file", b"x" * count)
        assert counter.next() == count
        if state["state"] != "running":
            break
    assert hog == "forks" or (state["state"], state["exit_code"] != 0) == ("exited", True)
    assert hog != "memory" or state["out_of_memory"]
    assert shutil.disk_usage(daemon.home).free > 0
    greedy.json("POST", f"/exec/{session}/cancel", json={"grace_ms": 1})
    after = greedy.run("rm -f filler")
    wait_until(lambda: greedy.sh("pgrep -cx bash; true") == "1", "the hog's end")
    assert hog != "disk" or "nearly full" in str(notices + after.excerpts["notices"])
    assert neighbour.suspend(durable=True)["durable"]
    assert neighbour.resume()["memory_restored"]
