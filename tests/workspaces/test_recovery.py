import json
import os
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Counter, kill_and_wait, refusal

from keyvm.common.home import cache_folder

pytestmark = pytest.mark.contract


def test_after_a_killed_daemon_the_same_processes_answer(new_daemon):
    daemon = new_daemon(KEYVM_HIBERNATE_AFTER_SECONDS=1)
    awake, parked = daemon.open(idle_policy="never"), daemon.open()
    counters = [Counter(awake), Counter(parked)]
    assert [counter.next() for counter in counters] == [1, 1]
    session = awake.start("until test -e go; do sleep .1; done; echo finished")
    parked.wait_for(residency="hibernated")
    pids, url = awake.pids, daemon.url
    daemon.kill()
    daemon.start()
    assert [daemon.open(workspace.key).id for workspace in (awake, parked)] == [awake.id, parked.id]
    assert ([counter.next() for counter in counters], awake.pids, daemon.url) == ([2, 2], pids, url)
    awake.write("go", b"")
    assert awake.read_output(session, wait_ms=30_000)["stdout"]["data"] == b"finished\n"


@pytest.mark.slow_when_emulated
@pytest.mark.heavy
def test_operations_that_a_kill_interrupts_are_finished_by_the_next_daemon(new_daemon, key):
    daemon = new_daemon()
    workspace = daemon.open()
    counter = Counter(workspace)
    for route, body in [("/suspend", None), ("/resume", None), ("/fork", {"key": key})]:
        accepted = workspace.request("POST", route, json=body)
        daemon.kill()
        daemon.start()
        daemon.finish(accepted)
    assert [counter.next(), counter.next(daemon.open(key))] == [1, 1]


@pytest.mark.slow_when_emulated
def test_stopping_the_daemon_suspends_durably(new_daemon):
    daemon = new_daemon()
    workspace = daemon.open()
    counter = Counter(workspace)
    daemon.kill(signal.SIGTERM)
    assert workspace.pids == []
    daemon.start()
    assert workspace.json("GET", "/operations", params={"kind": "suspend"})["data"][0]["result"]["durable"]
    workspace.resume()
    assert counter.next() == 1


def test_a_killed_machine_boots_from_its_disk_and_says_so(daemon):
    workspace = daemon.open()
    workspace.write("acknowledged", b"yes")
    body = workspace.command("echo x >>ran; sync; sleep 99")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(workspace.json, "POST", "/exec/run", json=body)
        workspace.sh("until test -s ran; do sleep .05; done; sync")
        kill_and_wait(*workspace.pids)
        assert waiting.result()["session"]["state"] == "lost"
    workspace.wait_for(observed_state="suspended")
    assert refusal(workspace.request("GET", "/files", params={"path": "ran"}))[2] == "offline_unavailable"
    result = workspace.resume()
    assert (result["memory_restored"], result["cold_boot_reason"]) == (False, "host_lost")
    assert "No process survived" in result["notice"]
    assert workspace.json("POST", "/exec", json=body)["state"] == "lost"
    assert workspace.sh("cat ran acknowledged") == "x\nyes"


def rewrite(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def image_files(folder):
    """The largest comes last."""
    sizes = json.loads((folder / "seal.json").read_text())["files"]
    return [folder / name for name in sorted(sizes, key=sizes.get)]


def spoil_state(folder):
    for path in image_files(folder):
        if path.stat().st_size < 8 << 20:
            with path.open("r+b") as state:
                state.write(bytes(min(4096, path.stat().st_size)))


def cut_power_before_fsync(folder):
    (folder / "durable").unlink()
    rewrite(folder / "seal.json", lambda seal: seal.update(host_boot_id="an earlier boot"))


def change_processor(folder):
    rewrite(folder / "machine.json", lambda machine: machine["hardware"].update(cpu_features="another"))


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda folder: os.truncate(image_files(folder)[-1], 1 << 20), "memory_image_damaged"),
        (spoil_state, "memory_image_damaged"),
        (cut_power_before_fsync, "host_lost"),
        (change_processor, "runtime_changed"),
    ],
)
def test_an_unusable_image_gives_a_reported_cold_boot_with_every_file(daemon, needs, harm, reason):
    if reason == "memory_image_damaged":
        needs("separate_disk")
    workspace = daemon.open()
    workspace.sh("echo unsynced >note; mkdir /tmp/a; echo scratch >/tmp/a/note")
    workspace.suspend(durable=True)
    harm(workspace.folder)
    result = workspace.resume()
    assert (result["resume_path"], result["cold_boot_reason"]) == ("cold_boot", reason)
    assert workspace.sh("cat note /tmp/a/note; rm -r /tmp/a") == "unsynced\nscratch"


def test_a_durable_image_survives_a_restart_of_the_host(daemon):
    workspace = daemon.open()
    workspace.suspend(durable=True)
    rewrite(workspace.folder / "seal.json", lambda seal: seal.update(host_boot_id="an earlier boot"))
    assert workspace.resume()["memory_restored"]


@pytest.mark.heavy
def test_a_deep_home_moves_and_outlives_its_cache(new_daemon, daemon, tmp_path, needs):
    needs("movable_home")
    daemon.open()  # Fills the real cache.
    cache = tmp_path / "cache"
    for part in ("images", "snapshots"):
        # Copying every snapshot would be slow, and links cost nothing.
        shutil.copytree(
            cache_folder() / part, cache / part, symlinks=True, copy_function=link_if_file, ignore=busy
        )
    deep = tmp_path / ("a folder, with 100% odd=name " * 6) / "home"
    first = new_daemon(home=deep, KEYVM_CACHE=cache)
    workspace = first.open()
    counter = Counter(workspace)
    first.kill(signal.SIGTERM)
    shutil.rmtree(cache)
    workspace.daemon = new_daemon(home=deep.rename(tmp_path / "moved"), KEYVM_CACHE=cache)
    assert workspace.resume()["memory_restored"]
    assert (counter.next(), counter.next(workspace.fork())) == (1, 2)


def busy(_, names):
    return [name for name in names if name.endswith((".lock", ".draft")) or ".building-" in name]


def link_if_file(source, target):
    if os.path.isfile(source):
        os.link(source, target)


@pytest.mark.slow_when_emulated
def test_a_home_of_a_newer_keyvm_is_refused_untouched(new_daemon):
    daemon = new_daemon()
    daemon.kill(signal.SIGTERM)
    database = sqlite3.connect(daemon.home / "keyvm.db", isolation_level=None)
    (current,) = database.execute("SELECT version_num FROM alembic_version").fetchone()
    database.execute("UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(AssertionError, match="newer keyvm"):
        daemon.start()
    database.execute("UPDATE alembic_version SET version_num = ?", (current,))
    database.close()
