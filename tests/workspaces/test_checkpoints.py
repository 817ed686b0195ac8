import json
import shutil
from datetime import UTC, datetime

import pytest
from harness import Counter, refusal, wait_until


def names(workspace):
    return [one["name"] for one in workspace.json("GET", "/checkpoints")["data"]]


@pytest.mark.contract
def test_a_rollback_brings_back_files_and_memory_and_can_be_undone(daemon):
    workspace = daemon.open()
    counter, earlier = Counter(workspace), workspace.start("sleep 999")
    workspace.write("file", b"good")
    workspace.result("/snapshot", label="a/b")
    assert (counter.next(), counter.next()) == (1, 2)
    later = workspace.command("echo bad >file")
    workspace.json("POST", "/exec/run", json=later)

    assert workspace.result("/rollback", checkpoint="a/b")["memory_restored"]
    assert workspace.json("POST", "/exec/run", json=later)["session"]["state"] == "lost"
    assert workspace.json("GET", f"/exec/{earlier}")["state"] == "running"
    assert (workspace.read("file"), counter.next(), workspace.view()["ownership_epoch"]) == (b"good", 1, 2)

    workspace.result("/rollback", checkpoint="before-rollback")
    assert (workspace.read("file"), counter.next(), names(workspace)) == (
        b"bad\n",
        3,
        ["a/b", "before-rollback.replaced-1", "before-rollback"],
    )


def test_a_name_used_again_renames_its_checkpoint_and_a_suspended_workspace_stays_so(daemon):
    workspace = daemon.open()
    for content in (b"1", b"2"):
        workspace.resume()
        workspace.write("file", content)
        workspace.suspend()
        workspace.result("/snapshot", label="slot")
    assert (names(workspace), workspace.view()["observed_state"]) == (
        ["slot.replaced-1", "slot"],
        "suspended",
    )
    workspace.result("/rollback", checkpoint="slot.replaced-1")
    assert workspace.sh("cat file") == "1"
    workspace.result("/rollback", checkpoint="slot")
    assert workspace.sh("cat file") == "2"
    assert workspace.request("DELETE", "/checkpoints", params={"checkpoint": "slot"}).status_code == 204
    assert (
        refusal(workspace.request("POST", "/rollback", json={"checkpoint": "slot"}))[2]
        == "checkpoint_not_found"
    )


@pytest.mark.single_host
def test_replaced_states_are_kept_for_a_week_and_within_their_bound(daemon):
    workspace = daemon.open()
    workspace.result("/snapshot", label="before-reset")
    workspace.result("/reset", confirm_destructive=True)
    workspace.suspend()
    notices = [workspace.result("/snapshot", label="step").get("notice") for _ in range(12)]
    assert (notices[:-1], "step.replaced-1 was deleted" in notices[-1]) == ([None] * 11, True)

    listed = {one["name"]: one["expires_at"] for one in workspace.json("GET", "/checkpoints")["data"]}
    assert [name for name in listed if not listed[name]] == ["before-reset", "step"]
    expiring = {name: datetime.fromisoformat(at) - datetime.now(UTC) for name, at in listed.items() if at}
    assert list(expiring) == ["before-reset.replaced-1", *(f"step.replaced-{n}" for n in range(2, 12))]
    assert {left.days for left in expiring.values()} == {6}
    assert len(list((daemon.home / "checkpoints").iterdir())) == len(listed)


@pytest.mark.parametrize("damage", ["gone", "cannot start"])
def test_a_failed_rollback_leaves_the_workspace_as_it_was(new_daemon, damage):
    daemon = new_daemon()
    workspace = daemon.open()
    counter = Counter(workspace)
    folder = daemon.home / "checkpoints" / workspace.result("/snapshot", label="a")["checkpoint_id"]
    counter.next()
    description = json.loads((folder / "machine.json").read_text())
    description["blueprint"]["boot"] = "missing"
    (folder / "machine.json").write_text(json.dumps(description))
    if damage == "gone":
        shutil.move(folder, daemon.home / "aside")
    assert workspace.operate("/rollback", checkpoint="a")["state"] == "failed"
    assert (workspace.view()["observed_state"], counter.next(), names(workspace)) == ("running", 2, ["a"])
    if damage == "gone":
        shutil.move(daemon.home / "aside", folder)
    # The failure of a machine to start is logged with its traceback.
    (daemon.home / "daemon.log").write_text("")


@pytest.mark.heavy
def test_a_rollback_that_a_kill_interrupts_is_finished_once(new_daemon):
    daemon = new_daemon()
    workspace = daemon.open()
    workspace.write("file", b"saved")
    workspace.result("/snapshot", label="a")
    for leftover in ("*.draft", "*.new", None):
        workspace.write("file", b"later")
        operation = workspace.json("POST", "/rollback", json={"checkpoint": "a"})["operation"]
        old = daemon.home / "checkpoints" / operation["id"]
        wait_until(
            lambda old=old, pattern=leftover: old.exists() or (pattern and list(old.parent.glob(pattern))),
            "a step",
        )
        daemon.kill()
        daemon.start().finish(daemon.api.get(f"/v1/operations/{operation['id']}"))
        assert workspace.sh("cat file") == "saved"
    workspace.result("/rollback", checkpoint="before-rollback")
    assert workspace.sh("cat file") == "later"


def test_a_reset_starts_from_the_template_and_keeps_a_way_back(daemon):
    workspace = daemon.open(labels={"a": "b"})
    workspace.write("file", b"x")
    assert refusal(workspace.request("POST", "/reset", json={"confirm_destructive": False}))[0] == 422
    result = workspace.result("/reset", confirm_destructive=True)
    assert (result["resume_path"], workspace.sh("ls"), workspace.view()["labels"]) == (
        "reset_blank_layer",
        "",
        {"a": "b"},
    )
    assert workspace.json("GET", "/checkpoints")["data"][0]["expires_at"]
    workspace.result("/rollback", checkpoint=result["recovery_checkpoint_id"])
    assert workspace.sh("ls") == "file"


def test_many_forks_have_one_instant_and_come_all_or_not_at_all(daemon, key):
    workspace = daemon.open()
    workspace.start("for ((n = 0; ; n++)); do echo $n $(hostname) >>log; sleep .05; done")
    wait_until(lambda: workspace.run("test -s log").exit_code == 0, "a line")
    keys = [f"{key}/{number}" for number in range(3)]
    assert (
        refusal(workspace.request("POST", "/fork-many", json={"keys": [*keys, workspace.key]}))[2]
        == "key_in_use"
    )
    assert daemon.api.get("/v1/workspaces", params={"key_prefix": key}).json()["data"] == []
    first, again = (
        workspace.json("POST", "/fork-many", json={"keys": keys}, headers={"Idempotency-Key": key})
        for _ in range(2)
    )
    assert [one["workspace"]["id"] for one in first["forks"]] == [
        one["workspace"]["id"] for one in again["forks"]
    ]
    source = workspace.sh("hostname")
    assert len({daemon.open(one).sh(f"grep -c {source} log") for one in keys}) == 1
    wait_until(lambda: not names(workspace), "the capture's removal")


def test_changes_against_the_template(daemon, needs):
    needs("changes")
    workspace = daemon.open()
    workspace.sh(
        "mkdir a; echo 1 >a/x; touch a.txt $'\\xff'; echo >>.bashrc; chmod 600 .profile; "
        "sudo sh -c 'rm /usr/bin/yes /usr/bin/zcat; ln -s gzip /usr/bin/zcat'"
    )

    def changes(prefix, **query):
        return workspace.json("GET", "/changes", params={"path_prefix": prefix, **query})

    pages = [changes("/home", limit=2, summary=True, hash=True)]
    while pages[-1]["next_cursor"]:
        pages.append(changes("/home", limit=2, hash=True, cursor=pages[-1]["next_cursor"]))
    found = {one["path"].removeprefix("/home/user/"): one for page in pages for one in page["data"]}
    assert [(name, one["change"]) for name, one in found.items()] == [
        *((".bashrc", "modified"), (".profile", "metadata")),
        *((name, "added") for name in ("a", "a.txt", "a/x", "\ufffdFF")),
    ]
    assert pages[0]["summary"] == {"modified": 1, "metadata": 1, "added": 4}
    assert found["a/x"]["sha256"] == workspace.sh("sha256sum a/x").split()[0]
    assert [
        (one["path"], one["change"]) for one in changes("/usr/bin/")["data"] if one["path"] > "/usr/bin/y"
    ] == [
        ("/usr/bin/yes", "deleted"),
        ("/usr/bin/zcat", "replaced"),
    ]
    assert sum(changes("/", summary=True)["summary"].values()) < 50


@pytest.mark.contract
def test_changes_has_a_rewrite_that_keeps_the_size_and_the_time(daemon, needs):
    needs("changes")
    workspace = daemon.open()
    workspace.sh(
        """for name in .bashrc .profile; do cp -p $name /tmp/saved; tr a b </tmp/saved >$name
        [ $name = .bashrc ] || cat /tmp/saved >$name; touch -r /tmp/saved $name; done"""
    )
    for one in (workspace, workspace.fork()):
        found = one.json("GET", "/changes", params={"path_prefix": "/home/user/."})["data"]
        assert [(change["path"], change["change"]) for change in found] == [
            ("/home/user/.bashrc", "modified")
        ]
