"""What goes wrong with one workspace stays with that workspace."""

import contextlib
import os
import signal
from datetime import UTC, datetime

import psutil
import pytest
from client.support import keyvm
from harness import HELD, Counter, jails_using, kill_and_wait, wait_until
from workspaces.test_locked_database import locked

pytestmark = [pytest.mark.contract, pytest.mark.single_host, pytest.mark.slow_when_emulated]


@pytest.fixture(autouse=True)
def _on_linux(needs):
    needs("guarded_mounts")


def outermost_process(workspace):
    (pid,) = workspace.pids
    jail = [one for one in psutil.Process(pid).parents() if one.name() == "bwrap"][-1]
    return os.getsid(jail.pid)


@pytest.mark.parametrize("has_mount", [False, True])
def test_a_machine_whose_jail_is_killed_ends_whole_and_boots_again(daemon, tmp_path, has_mount):
    mounts = [{"host_path": str(tmp_path), "guest_path": "/w"}] if has_mount else []
    workspace = daemon.open(idle_policy="never", mounts=mounts)
    workspace.write("note", b"kept")
    kill_and_wait(outermost_process(workspace))
    workspace.wait_for(observed_state="suspended")
    wait_until(lambda: not jails_using(workspace.folder), "the end of its processes")
    assert workspace.resume()["cold_boot_reason"] == "host_lost"
    assert workspace.sh("cat note") == "kept"


@pytest.mark.heavy
@pytest.mark.parametrize("daemon_runs", [False, True])
def test_the_same_holds_for_a_machine_that_an_earlier_daemon_started(new_daemon, tmp_path, daemon_runs):
    daemon = new_daemon()
    (project := tmp_path / "project").mkdir()
    workspace = daemon.open(idle_policy="never", mounts=[{"host_path": str(project), "guest_path": "/w"}])
    daemon.kill()
    if daemon_runs:
        daemon.start()
    kill_and_wait(outermost_process(workspace))
    if not daemon_runs:
        daemon.start()
    workspace.wait_for(observed_state="suspended")
    assert workspace.resume()["cold_boot_reason"] == "host_lost"
    assert workspace.sh("echo new >/w/file; cat /w/file") == "new"


@pytest.mark.heavy
def test_a_silent_machine_holds_up_neither_an_open_nor_its_own_delete(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=512, KEYVM_ADMISSION="size", KEYVM_FREEZE_AFTER_SECONDS=600)
    silent, idle = (daemon.open(caps={"memory_mib": 256}) for _ in range(2))
    for process in jails_using(silent.folder):
        process.suspend()
    opened = daemon.open(caps={"memory_mib": 256})
    assert (opened.sh("echo up"), idle.view()["residency"]) == ("up", "hibernated")
    # The daemon gives a silent agent 30 s, so the open cannot have waited for this one.
    assert (datetime.now(UTC) - datetime.fromisoformat(opened.view()["created_at"])).total_seconds() < 30

    stuck = silent.json("POST", "/snapshot")["operation"]
    daemon.finish(silent.request("DELETE", headers=HELD))
    error = daemon.api.get(f"/v1/operations/{stuck['id']}").json()["operation"]["error"]
    assert (error["details"]["reason"], jails_using(silent.folder)) == ("workspace_deleted", [])


@pytest.mark.heavy
def test_a_stop_saves_every_workspace_that_it_can_and_names_the_rest(new_daemon, tmp_path):
    daemon = new_daemon()
    sound, broken = daemon.open(idle_policy="never"), daemon.open(idle_policy="never")
    counters = [Counter(sound), Counter(broken)]
    keyvm(daemon, "export", sound.key, tmp_path / "file")
    keyvm(daemon, "import", tmp_path / "file", "--key", "imported")
    with contextlib.ExitStack() as mended:
        # A save ends by writing its seal, for which this leaves no place.
        (broken.folder / "seal.json").mkdir()
        mended.callback((broken.folder / "seal.json").rmdir)
        complaint = keyvm(daemon, "stop", code=1).stderr.decode()
    assert (broken.key in complaint, sound.key in complaint, sound.pids) == (True, False, [])

    (daemon.home / "daemon.log").write_text("")
    daemon.start()
    assert sound.resume()["memory_restored"]
    assert [counters[0].next(), counters[0].next(daemon.open("imported"))] == [1, 1]


@pytest.mark.heavy
def test_a_stop_saves_the_machines_also_while_the_database_is_locked(new_daemon):
    daemon = new_daemon()
    workspace = daemon.open(idle_policy="never")
    counter = Counter(workspace)
    with locked(daemon):
        daemon.kill(signal.SIGTERM)
    assert (workspace.pids, (workspace.folder / "durable").exists()) == ([], True)
    daemon.start()
    assert counter.next() == 1


@pytest.mark.heavy
def test_a_background_loop_outlives_an_error(new_daemon):
    daemon = new_daemon(KEYVM_COMPRESS_AFTER_SECONDS=1)
    workspace = daemon.open()
    machines = daemon.home / "machines"
    machines.chmod(0o300)
    try:
        failures = 'keyvm_loop_failures_total{loop="compression"}'
        wait_until(lambda: failures in daemon.api.get("/metrics").text, "the loop's failure")
    finally:
        machines.chmod(0o700)
    workspace.suspend(durable=True)
    wait_until(lambda: list(workspace.folder.rglob("*.zst")), "compression")
