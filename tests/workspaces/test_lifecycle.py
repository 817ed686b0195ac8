import contextlib
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from harness import HELD, Counter, refusal

pytestmark = pytest.mark.contract


def test_open_reconnects_and_never_resets(daemon):
    first = daemon.open(labels={"a": "1"})
    assert first.reply["operation"]["result"]["start_path"] == "template_snapshot"
    first.write("kept", b"yes")
    first.suspend()
    again = daemon.open(first.key, labels={"b": "2"})
    assert (first.reply["created"], again.reply["created"], again.id) == (True, False, first.id)
    assert (again.sh("cat kept"), again.view()["labels"]) == ("yes", {"b": "2"})
    assert daemon.open(first.key, caps={"memory_mib": 2304}).view()["caps"]["memory_mib"] == 2304


def test_twenty_parallel_opens_make_one_workspace(daemon, key):
    def open_once(number):
        body = {"key": key, "template": "minimal"}
        with contextlib.suppress(httpx.TimeoutException):
            reply = daemon.api.post(
                "/v1/workspaces/open", json=body, headers=HELD, timeout=180 if number else 0.02
            )
            return reply.json()["workspace"]["id"]

    with ThreadPoolExecutor(20) as pool:
        assert len(set(pool.map(open_once, range(20))) - {None}) == 1
    assert len(daemon.api.get("/v1/workspaces", params={"key": key}).json()["data"]) == 1


def test_suspend_keeps_processes_and_raises_the_epoch(daemon):
    workspace = daemon.open()
    counter = Counter(workspace)
    token = {"Authorization": f"Bearer {workspace.json('POST', '/tool-tokens')['token']}"}
    assert counter.next() == 1
    assert workspace.suspend(durable=True)["durable"] is True
    assert workspace.pids == []
    for route in ("/exec", "/wake-hint"):
        assert (
            refusal(workspace.request("POST", route, json=workspace.command("true")))[1]
            == "workspace_not_running"
        )
    assert workspace.resume()["memory_restored"] is True
    assert counter.next() == 2
    assert refusal(workspace.request("POST", "/wake-hint", headers=token))[1] == "stale_epoch"
    assert refusal(workspace.request("POST", "/resume"))[2] == "already_running"
    assert workspace.resume() is None


def test_a_suspend_answers_before_it_is_durable(daemon):
    workspace = daemon.open()
    assert workspace.suspend()["durability"]["state"] == "pending"
    assert not (workspace.folder / "durable").exists() or workspace.suspend()["durable"]
    assert workspace.suspend(durable=True)["durability"]["durable_at"]
    workspace.resume()
    assert not {"durable", "seal.json"} & {path.name for path in workspace.folder.iterdir()}


def test_reading_a_suspended_workspace_leaves_it_as_it_was(daemon, needs):
    needs("offline_reads")
    workspace = daemon.open()
    workspace.start("echo needle >note; while :; do echo >>ticks; sleep .05; done")
    workspace.sh("until test -s ticks; do sleep .05; done")
    workspace.suspend(durable=True)

    def saved():
        # A gVisor disk is closed to its owner, except as root of a user namespace.
        listing = ["find", ".", "-mindepth", "1", "!", "-name", "borrower*", "-printf", "%p %T@\\n"]
        listing += ["!", "-readable", "-prune"]
        return sorted(subprocess.check_output(["unshare", "-r", *listing], cwd=workspace.folder).splitlines())

    before, ticks = saved(), workspace.read("ticks")
    response = workspace.request("GET", "/files", params={"path": "note"})
    assert (response.content, response.headers["x-served-from"]) == (b"needle\n", "disk")
    assert "note" in [
        entry["name"] for entry in workspace.json("GET", "/files/list", params={"path": "."})["entries"]
    ]
    assert workspace.json("POST", "/files/search", json={"path": ".", "pattern": "needle"})["matches"]
    assert (workspace.read("ticks"), saved(), workspace.view()["observed_state"]) == (
        ticks,
        before,
        "suspended",
    )
    assert workspace.resume()["memory_restored"]
    assert len(workspace.pids) == 1


def test_forks_keep_memory_and_get_their_own_identity_and_randomness(daemon):
    parent = daemon.open(labels={"a": "1"})
    counter = Counter(parent)
    counter.next()
    parent.sh("echo unsynced >note")
    family = [parent.fork() for _ in range(3)]
    parent.suspend()
    family += [parent.fork(), parent]
    assert parent.view()["observed_state"] == "suspended"
    parent.resume()
    probe = (
        "head -c 16 /dev/urandom | od -An -tx1; hostname; cat /etc/machine-id /proc/sys/kernel/random/boot_id"
    )
    lines = [line for member in family for line in member.sh(probe).splitlines()]
    assert len(set(lines)) == len(lines) == 20
    assert [counter.next(member) for member in family] == [2] * 5
    # A generator in a process is memory like any other, as the docs warn.
    assert len({counter.draw(member) for member in family}) == 1
    family[0].sh("echo changed >note")
    assert [member.sh("cat note") for member in family[:2]] + [parent.sh("cat note")] == [
        "changed",
        *["unsynced"] * 2,
    ]
    assert (family[0].view()["forked_from_workspace_id"], family[0].view()["labels"]) == (
        parent.id,
        {"a": "1"},
    )
    assert refusal(parent.request("POST", "/fork", json={"key": family[0].key}))[2] == "key_in_use"


def test_delete_leaves_a_tombstone_and_frees_the_key(daemon):
    workspace = daemon.open()
    workspace.write("old", b"")
    assert workspace.request("DELETE").status_code == 202
    assert refusal(workspace.request("GET", "/files", params={"path": "old"}))[2] == "workspace_deleted"
    successor = daemon.open(workspace.key)
    assert (successor.id > workspace.id, successor.sh("ls")) == (True, "")
    assert (workspace.view()["observed_state"], workspace.pids, workspace.folder.exists()) == (
        "deleted",
        [],
        False,
    )
    assert [operation["kind"] for operation in workspace.json("GET", "/operations")["data"]] == [
        "delete",
        "open",
    ]


def test_an_idempotency_key_makes_a_repeat_harmless(daemon, key):
    workspace, headers = daemon.open(), HELD | {"Idempotency-Key": key}
    first = daemon.finish(workspace.request("POST", "/suspend", headers=headers))
    workspace.resume()
    assert workspace.json("POST", "/suspend", headers=headers)["operation"]["id"] == first["operation"]["id"]
    assert workspace.view()["observed_state"] == "running"
    assert refusal(workspace.request("POST", "/resume", headers=headers))[2] == "operation_id_reused"
    headers["Idempotency-Key"] += "-fork"
    copies = {
        workspace.json("POST", "/fork", json={"key": key}, headers=headers)["workspace"]["id"]
        for _ in range(2)
    }
    assert len(copies) == 1


def test_listing_filters_and_pages(daemon):
    made = [daemon.open(name, labels={"team": name[-1]}) for name in ("p%/a", "p%/b", "P%/a", "px/a")]
    made[1].suspend()

    def listed(**params):
        return daemon.api.get("/v1/workspaces", params=params).json()

    def keys(**params):
        return [view["workspace_key"] for view in listed(**params)["data"]]

    assert keys(key_prefix="p%") == ["p%/a", "p%/b"]
    assert keys(key_prefix="p", labels='{"team": "a"}') == ["p%/a", "px/a"]
    assert keys(state="suspended") == ["p%/b"]
    assert keys(key_prefix="p", cursor=listed(key_prefix="p", limit=2)["next_cursor"]) == ["px/a"]


@pytest.mark.parametrize("name", ["../../x", "東京/🐙 a?b#c", "/", "k" * 256])
def test_a_key_is_data(daemon, name):
    workspace = daemon.open(name)
    assert (workspace.view()["workspace_key"], workspace.folder.is_dir()) == (name, True)
    assert daemon.open(name).id == workspace.id


def test_the_clock_is_right_after_a_long_park(daemon):
    workspace = daemon.open()
    # To a guest with a clock of its own, this is what 30 s of standing still looks like.
    workspace.run("sudo date -s '-30 seconds'")
    workspace.suspend()
    workspace.resume()
    before = time.time()
    assert before - 1 <= float(workspace.sh("echo $EPOCHREALTIME")) <= time.time() + 1
