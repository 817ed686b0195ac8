"""The daemon's event loop never waits for an fsync, or for a user's folder, which may hang."""

import sys
from pathlib import Path

import keyvm
from keyvm.common.home import cache_folder


def test_no_fsync_and_no_lookup_in_a_users_folder_runs_on_the_event_loop(new_daemon, tmp_path):
    log = tmp_path / "on-the-loop"
    project = tmp_path / "project"
    project.mkdir()
    daemon = new_daemon(start=False, KEYVM_FREEZE_AFTER_SECONDS=0.3)
    daemon.launcher = [sys.executable, Path(__file__).with_name("watched_daemon.py"), log]
    daemon.start()
    # Nothing is served before the daemon has started.
    log.write_text("")

    mounts = [{"host_path": str(project), "guest_path": "/w", "protect": False}]
    workspace = daemon.open(mounts=mounts)
    workspace.sh("echo 1 >/w/file")
    daemon.open(workspace.key, mounts=mounts)
    workspace.wait_for(residency="frozen")
    workspace.sh("cat /w/file")
    workspace.suspend(durable=True)
    workspace.resume()
    daemon.open().sh("true")
    workspace.fork()
    checkpoint = workspace.result("/snapshot")["checkpoint_id"]
    workspace.result("/rollback", checkpoint=checkpoint)
    workspace.result("/caps", "PATCH", memory_mib=workspace.view()["caps"]["memory_mib"] + 128)
    daemon.delete_workspaces()

    calls = log.read_text().splitlines()
    assert any(str(daemon.home) in call for call in calls), "nothing was watched"
    # A machine's jail shows its folders under /shares.
    forbidden = ("fsync ", "fdatasync ", str(project), "/root/shares")
    assert {call for call in calls if any(part in call for part in forbidden)} == set()
    code = [Path(keyvm.__file__).parent, *filter(None, sys.path)]
    own = tuple(map(str, (daemon.home, cache_folder(), *code, "/proc", "/sys", "/dev", "/usr")))
    paths = {call: call.split()[1] for call in calls}
    assert {
        call for call, path in paths.items() if path.startswith("/") and not path.startswith(own)
    } == set()
