"""A process that cannot be saved is named, and is given up only on request."""

import os

import pytest
from client.support import keyvm, kill_machine
from features.ports.visiting import token_for, visitor
from harness import Counter, wait_until
from mcp_servers.workspaces.driver import connect


def open_unsavable(daemon, folder, **fields):
    """Its `sleep` holds a deleted file that is larger than the disk on which a copy could be kept."""
    with open(folder / "large", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 1100 << 20)
    mounts = [{"host_path": str(folder), "guest_path": "/w"}]
    workspace = daemon.open(caps={"disk_gib": 1}, mounts=mounts, **fields)
    workspace.sh("exec 3</w/large; sleep 999 <&3 3<&- >/dev/null 2>&1 & rm /w/large")
    return workspace


def names_the_holder(text):
    return '"sleep' in text and "/w/large" in text


def test_only_a_forced_suspend_gives_up_the_processes(gvisor, tmp_path):
    workspace = open_unsavable(gvisor, tmp_path, idle_policy="never")
    counter = Counter(workspace)

    error = workspace.operate("/suspend")["error"]
    assert error["details"]["reason"] == "processes_not_savable"
    assert names_the_holder(error["message"])
    assert workspace.view()["residency"] == "resident"

    checkpoint = workspace.result("/snapshot", label="then")
    copy = workspace.fork().reply["operation"]["result"]
    assert counter.next() == 1
    forced = workspace.result("/suspend", force=True)
    for result in (
        checkpoint,
        copy,
        forced,
        workspace.resume(),
        workspace.result("/rollback", checkpoint="then"),
    ):
        assert result["cold_boot_reason"] == "deleted_files_open"
        assert names_the_holder(result["notice"])
    gvisor.delete_own_workspaces()


def test_an_idle_workspace_stays_frozen_until_the_daemon_stops(new_daemon, tmp_path):
    daemon = new_daemon(KEYVM_RUNTIME="gvisor")
    (project := tmp_path / "project").mkdir()
    workspace = open_unsavable(daemon, project)
    counter = Counter(workspace)
    workspace.json("POST", "/suspend-when-idle", json={"after_seconds": 0})
    wait_until(lambda: workspace.json("GET", "/operations?state=failed")["data"], "the refused suspend")
    assert (workspace.view()["observed_state"], workspace.view()["residency"]) == ("running", "frozen")
    assert names_the_holder(
        " ".join(workspace.json("POST", "/exec/run", json=workspace.command("true"))["notices"])
    )
    assert counter.next() == 1
    assert len(workspace.json("GET", "/operations?kind=suspend")["data"]) == 1

    said = keyvm(daemon, "stop").stdout.decode()
    wait_until(lambda: not daemon.is_alive(), "the daemon's exit")
    assert workspace.key in said
    assert names_the_holder(said)


@pytest.mark.parametrize(
    ("tool", "arguments"), [("exec", {"command": "true"}), ("list_files", {"path": "/"})]
)
def test_a_cold_boot_that_a_port_caused_is_told_once_to_the_next_tool_call(daemon, tool, arguments):
    workspace = daemon.open()
    url = workspace.json("PUT", "/ports/8000")["url"]
    kill_machine(daemon, workspace.id)
    with visitor() as browser:
        assert browser.get(url, headers=token_for(workspace)).status_code == 502
    assert workspace.view()["observed_state"] == "running"
    with connect(daemon.env) as server:
        results = [str(server.call(tool, workspace_key=workspace.key, **arguments)) for _ in range(2)]
    assert [result.count("No process survived") for result in results] == [1, 0]
