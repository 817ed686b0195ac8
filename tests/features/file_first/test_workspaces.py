from concurrent.futures import ThreadPoolExecutor

import pytest
import shardflux
from client.support import client_of, eventually, refused
from harness import kill_and_wait, refusal

HOME = "/home/user"


@pytest.fixture
def tree(client, needs, key):
    needs("volumes")
    return client.open(key, template="minimal", mode="file_first")


def run(tree, script, **options):
    execution = tree.executions.run(script, **options)
    assert (execution.state, execution.exit_code) == ("succeeded", 0), execution
    return execution


def changed(changes):
    return {one.path.removeprefix(f"{HOME}/"): one.change for one in changes}


def begin_endless(daemon, tree):
    """Returns the id of its machine, once the command has written a file."""
    body = {"execution_id": "endless-1", "argv": ["bash", "-c", "echo x >half; sleep 999"]}
    response = daemon.api.post(f"/v1/workspaces/{tree.id}/exec", json=body, headers={"Prefer": "wait=1"})
    assert (response.status_code, response.json()["state"]) == (202, "running")
    machines = daemon.folder_of(tree.id).parent
    eventually((machines.with_name("checkouts") / tree.id / "half").exists)
    (machine,) = machines.iterdir()
    return machine.name


def test_files_work_with_no_machine_and_each_change_is_a_revision(daemon, tree):
    files = tree.files
    assert (tree.view.tree_revision, files.list("~").entries) == (0, [])
    written = files.write("src/a.txt", "one\r\nneedle\r\n", mode="600")
    assert files.write("src/a.txt", "three\r\n", append=True).file.mode == "0600"
    with refused("revision_mismatch"):
        files.edit("src/a.txt", [{"old_text": "one", "new_text": "1"}], expected_revision=written.revision)
    files.edit("src/../src/a.txt", [{"old_text": "one\nneedle", "new_text": "1\nNeedle"}])
    files.write("node_modules/b", "needle")
    assert (files.read("src/a.txt", offset=3, length=6).data, files.stat("src").type) == (
        b"Needle",
        "directory",
    )
    (match,) = files.search(HOME, "n.+e$", regex=True, case_insensitive=True, context_lines=1).matches
    assert (match.path, match.line, match.before, match.after) == (f"{HOME}/src/a.txt", 2, ["1"], ["three"])
    assert len(files.search(HOME, "eedle", exclude=[], include=["b"]).matches) == 1

    for reason, call in {
        "outside_tree_root": lambda: files.write("/etc/passwd", "x"),
        "path_not_found": lambda: files.write("no/folder", "x", create_parents=False),
        "is_a_directory": lambda: files.write("src", "x"),
        "not_a_directory": lambda: files.write("src/a.txt/b", "x"),
        "directory_not_empty": lambda: files.remove("src"),
        "invalid_path": lambda: files.remove(HOME, recursive=True),
        "edit_not_found": lambda: files.edit("src/a.txt", [{"old_text": "none", "new_text": ""}]),
        "invalid_pattern": lambda: files.search(HOME, "(", regex=True),
        "offset_past_end": lambda: files.read("src/a.txt", offset=99),
        "tree_too_large": lambda: files.write("d/" * 101 + "f", "x"),
        "tree_revision_mismatch": lambda: files.remove("src/a.txt", if_tree_revision=3),
        "revision_not_found": lambda: tree.revisions.restore(9),
    }.items():
        with refused(reason):
            call()
    outside = daemon.api.get(f"/v1/workspaces/{tree.id}/files", params={"path": "../x"})
    assert (refusal(outside), outside.headers["X-Tree-Revision"]) == (
        (404, "not_found", "outside_tree_root"),
        "4",
    )

    files.remove("src", recursive=True, if_tree_revision=4)
    assert changed(tree.revisions.diff(1, 5).data) == {
        "node_modules": "added",
        "node_modules/b": "added",
        "src": "deleted",
        "src/a.txt": "deleted",
    }
    assert (tree.revisions.restore(1).number, files.read("src/a.txt").data) == (6, b"one\r\nneedle\r\n")
    assert [one.cause for one in tree.revisions.list(limit=2).data] == ["restore 1", f"delete {HOME}/src"]
    assert not list((daemon.home / "machines").iterdir())


def test_parallel_appends_all_land_and_a_repeat_does_not(daemon, tree):
    def append(number):
        params, headers = {"path": "log", "append": True}, {"Idempotency-Key": f"{number % 10}"}
        daemon.api.put(
            f"/v1/workspaces/{tree.id}/files", params=params, headers=headers, content=b"%d" % (number % 10)
        ).raise_for_status()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(append, range(20)))
    assert (bytes(sorted(tree.files.read("log").data)), tree.refresh().tree_revision) == (b"0123456789", 10)


@pytest.mark.contract
def test_only_the_home_outlasts_an_execution_with_its_modes_links_and_empty_folders(client, daemon, tree):
    tree.files.write("run.sh", "echo ran $PWD; cat", mode="755")
    script = """./run.sh; mkdir -p empty shut; ln -s run.sh link; ln -s /etc/passwd out
        echo s >shut/s; chmod 0 shut/s shut
        touch /var/tmp/gone; sleep 999 >/dev/null 2>&1 & exit 3"""
    first = tree.executions.run(script, stdin=b"in")
    assert (first.exit_code, first.stdout, first.tree_revision) == (3, b"ran /home/user\nin", 2)
    assert changed(first.changed) == dict.fromkeys(["empty", "link", "out", "shut", "shut/s"], "added")
    assert (tree.files.read("link").data[:8], tree.files.read("shut/s").data) == (b"echo ran", b"s\n")
    with refused("outside_tree_root"):
        tree.files.read("out")

    client.prune()
    second = run(
        tree,
        "stat -c '%a %F' run.sh empty shut; readlink link; touch run.sh; ! ls /var/tmp/gone && ! pgrep sleep",
    )
    assert second.stdout == b"755 regular file\n755 directory\n0 directory\nrun.sh\n"
    assert (second.changed, second.tree_revision) == ([], 2)
    assert not list((daemon.home / "machines").iterdir())


def test_the_sdk_runs_replays_and_is_told_what_does_not_apply(sdk, daemon, key, tree):
    workspace = sdk.open(key, "minimal", mode="file_first")
    workspace.files.write(f"{HOME}/a", "1")
    done = workspace.executions.run("mv a b; seq 9999", execution_id="execution-1", output_limit_bytes=4)
    assert (done.ok, done.stdout, done.stdout_truncated, workspace.tree_revision) == (
        True,
        b"1\n2\n",
        True,
        2,
    )
    assert changed(done.changed) == {"a": "deleted", "b": "added"}
    again = workspace.executions.run("mv a b; seq 9999", execution_id="execution-1", output_limit_bytes=4)
    assert (again.replayed, again.stdout, workspace.executions.get("execution-1").ok) == (
        True,
        done.stdout,
        True,
    )
    with pytest.raises(shardflux.TreeRevisionMismatchError):
        workspace.files.write(f"{HOME}/a", "2", if_tree_revision=1)
    assert workspace.executions.run(["no-such-program"]).error_reason == "exec_failed_to_start"
    late = workspace.executions.run("echo 3 >b; sleep 99", timeout=1)
    assert (late.state, late.timed_out, workspace.files.read(f"{HOME}/b")) == ("succeeded", True, b"3\n")

    with refused("execution_id_reused"):
        tree.executions.run("true", execution_id="execution-1")
    for call in (
        tree.suspend,
        tree.resume,
        tree.reset,
        tree.checkpoint,
        tree.processes.list,
        tree.ports.list,
    ):
        with refused("not_supported_for_mode"):
            call()
    with refused("not_supported_for_mode"):
        tree.commands.start("true")
    body = {"key": key, "mode": "processful"}
    assert refusal(daemon.api.post("/v1/workspaces/open", json=body)) == (409, "conflict", "mode_mismatch")


def test_an_execution_holds_the_tree_and_publishes_nothing_if_its_machine_dies(daemon, tree):
    machine, path = begin_endless(daemon, tree), f"/v1/workspaces/{tree.id}"
    other = daemon.api.post(f"{path}/exec", json={"execution_id": "another-1", "argv": ["true"]})
    for response in (other, daemon.api.put(f"{path}/files", params={"path": "a"})):
        assert refusal(response) == (409, "workspace_busy", "execution_in_progress")
    assert (
        len(daemon.api.get("/v1/workspaces", params={"purpose": "any", "lifetime": "any"}).json()["data"])
        == 1
    )
    kill_and_wait(*daemon.machine_pids(machine))
    eventually(lambda: tree.executions.get("endless-1").finished_at)
    assert (tree.executions.get("endless-1").state, run(tree, "ls").stdout) == ("lost", b"")


def test_deleting_it_ends_its_execution(daemon, tree):
    begin_endless(daemon, tree)
    home = daemon.folder_of(tree.id).parents[1]
    tree.delete()
    assert not [*(home / "machines").iterdir(), *home.glob(f"checkouts/{tree.id}")]


@pytest.mark.heavy
def test_a_killed_daemon_or_a_full_host_publishes_nothing(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=2048)
    with client_of(daemon) as client:
        tree = client.open("tree", template="minimal", mode="file_first")
        tree.files.write("kept", "1")
        begin_endless(daemon, tree)
        daemon.kill()
        daemon.start()
        assert tree.executions.get("endless-1").error.details["reason"] == "lease_expired"
        assert run(tree, "ls").stdout == b"kept\n"
        too_large = tree.executions.run("truncate -s 11G sparse")
        assert (too_large.error.details["reason"], tree.refresh().tree_revision) == ("tree_too_large", 1)

        hog = client.open("hog", template="minimal", idle_policy="never")
        body = {"execution_id": "waiting-1", "argv": ["true"]}
        response = daemon.api.post(f"/v1/workspaces/{tree.id}/exec", json=body)
        assert refusal(response) == (503, "service_unavailable", "no_execution_host")
        hog.delete()
        assert daemon.api.post(f"/v1/workspaces/{tree.id}/exec", json=body).status_code == 201
