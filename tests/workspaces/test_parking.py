import time

import psutil
import pytest
from harness import Counter

pytestmark = pytest.mark.contract


def test_an_idle_workspace_freezes_then_hibernates_and_still_shows_running(drowsy):
    workspace = drowsy.open()
    counter = Counter(workspace)
    counter.next()
    workspace.wait_for(residency="frozen")
    assert counter.next() == 2
    workspace.wait_for(residency="hibernated", observed_state="running", ownership_epoch=1)
    assert workspace.json("POST", "/wake-hint") == {"residency": "hibernated"}
    workspace.wait_for(residency="frozen")
    before = time.time()
    assert before - 1 <= float(workspace.sh("echo $EPOCHREALTIME")) <= time.time() + 1
    assert (counter.next(), workspace.view()["ownership_epoch"]) == (3, 1)


@pytest.mark.slow_when_emulated
def test_a_frozen_workspace_uses_no_cpu(new_daemon):
    workspace = new_daemon(KEYVM_FREEZE_AFTER_SECONDS=0.3).open()
    workspace.sh("python3 -c 'import time\nwhile True: time.sleep(0.05)' >/dev/null 2>&1 &")
    workspace.wait_for(residency="frozen")
    assert psutil.Process(*workspace.pids).cpu_percent(interval=1) < 3


@pytest.mark.slow_when_emulated
def test_no_write_is_lost_over_ten_parks(drowsy):
    workspace = drowsy.open()
    for number in range(10):
        workspace.sh(f"echo {number} >>~/log")
        if number % 2:
            workspace.wait_for(residency="hibernated")
        else:
            workspace.suspend()
            assert workspace.resume()["memory_restored"]
    assert workspace.sh("cat ~/log").split() == list("0123456789")


def test_a_running_command_keeps_it_awake_and_then_it_parks(drowsy):
    workspace, started = drowsy.open(), time.time()
    session = workspace.start("sleep 4; touch ~/done")
    workspace.wait_for(residency="hibernated")
    parked = time.time()
    assert parked > started + 4
    assert drowsy.open(workspace.key).sh("ls") == "done"
    assert workspace.json("GET", f"/exec/{session}")["exit_code"] == 0


def test_suspend_when_idle_waits_for_commands_and_a_call_cancels_it(drowsy):
    workspace = drowsy.open(idle_policy="never")
    assert workspace.json("POST", "/suspend-when-idle", json={"after_seconds": 600})["suspend_request"][
        "not_before"
    ]
    workspace.sh("true")
    assert workspace.view()["idle"]["suspend_request"] is None
    workspace.json("POST", "/suspend-when-idle", json={"after_seconds": 600})
    assert workspace.json("DELETE", "/suspend-when-idle")["idle"]["suspend_request"] is None
    workspace.start("sleep 1; echo finished >note")
    workspace.json("POST", "/suspend-when-idle", json={"after_seconds": 0})
    workspace.wait_for(observed_state="suspended")
    workspace.resume()
    assert workspace.read("note") == b"finished\n"


def test_idle_policies(drowsy):
    never, fixed = drowsy.open(idle_policy="never"), drowsy.open(idle_policy="fixed:3")
    fixed.wait_for(observed_state="suspended")
    assert never.view()["residency"] == "resident"
    assert fixed.resume()["memory_restored"]


@pytest.mark.slow_when_emulated
def test_a_frozen_workspace_can_be_forked_again_and_then_saved(new_daemon):
    workspace = new_daemon(KEYVM_FREEZE_AFTER_SECONDS=0.3).open()
    counter = Counter(workspace)
    workspace.wait_for(residency="frozen")
    copies = [workspace.fork() for _ in range(2)]
    workspace.suspend()
    workspace.resume()
    assert [counter.next(one) for one in (workspace, *copies)] == [1, 1, 1]
