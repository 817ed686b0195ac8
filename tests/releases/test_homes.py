"""What each release wrote, with its own code, opens whole in today's.

Saved machines keep the agent of their release, so these tests also hold the host to the messages that those
agents speak.
"""

import json
import shutil
import signal
from types import SimpleNamespace

import pytest
from client.support import eventually, keyvm
from features.teams.people import Server, running, succeeded
from harness import Counter, refusal, wait_until
from releases import contents
from releases.history import RELEASES, check_out, short
from resources.egress.servers import HOST, Pages, serving
from terminals import Terminal

_RUNTIMES = ["gvisor", pytest.param("qemu", marks=pytest.mark.heavy)]
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module", params=RELEASES, ids=short)
def release(request, tmp_path_factory):
    return check_out(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module", params=_RUNTIMES)
def settings(request):
    return {"KEYVM_RUNTIME": request.param, "KEYVM_EGRESS_PERMIT": "127.0.0.1"}


def fill(server):
    contents.write_lodger(server)
    contents.write_tree(server)
    return SimpleNamespace(machine=contents.write_machine(server), team=contents.write_team(server))


@pytest.fixture(scope="module")
def upgraded(release, settings, tmp_path_factory):
    """Today's daemon in a home that the release has stopped, started again, and then left by a crash."""
    with running(tmp_path_factory.mktemp("home"), **settings | release) as server:
        written = fill(server)
        written.idle = Counter(server.open("earlier/idle"))
        server.kill(signal.SIGTERM)
        written.adopted = Counter(server.start().open("earlier/adopted"))
        server.kill()
        del server.env["PYTHONPATH"]
        yield server.start(), written


def test_a_saved_machine_wakes_in_the_middle_of_its_work(upgraded):
    server, written = upgraded
    asleep = contents.find(server, "earlier/machine")
    (item,) = asleep.json("POST", "/files/read-many", json={"paths": ["/tmp/file"]})["items"]
    assert (item["info"]["size"], asleep.read("file")) == (4, b"new\n")
    workspace = contents.wake(server, asleep.key)
    contents.check_port_and_secret(workspace, written.machine)
    contents.check_machine(workspace, written.machine)


def test_templates_volumes_trees_and_people_are_kept(upgraded):
    server, written = upgraded
    contents.check_lodger(server)
    contents.check_cached_steps(server)
    contents.check_tree(contents.find(server, "earlier/tree"))
    contents.check_team(server, written.team)


@pytest.mark.heavy
def test_a_daemon_of_the_release_that_still_runs_is_named_and_stopped(release, new_daemon):
    daemon = new_daemon(**release)
    counter = Counter(daemon.open("earlier"))
    del daemon.env["PYTHONPATH"]
    assert b"Run `keyvm stop`" in keyvm(daemon, "ws", "ls", code=1).stderr
    keyvm(daemon, "stop")
    eventually(lambda: not daemon.is_alive())
    keyvm(daemon, "ws", "resume", "earlier")
    assert counter.next() == 1


@pytest.fixture
def old(upgraded):
    """A machine that has run on through the upgrade, with the release's agent."""
    workspace = upgraded[1].adopted.workspace
    assert workspace.view()["upgrade_available"], "this machine should have an agent that is not today's"
    return workspace


def test_the_old_agent_runs_commands(old):
    assert old.sh("id -u; echo $V; pwd; cat", user="root", env={"V": "a b"}, cwd="/etc", stdin="aW4=") == (
        "0\na b\n/etc\nin"
    )
    assert old.run("sleep 99", timeout_ms=300).timed_out
    assert old.run("true", cwd="/missing").state == "failed_to_start"
    followed = old.request(
        "POST", "/exec", json=old.command("echo a; exit 2"), headers={"Accept": "application/x-ndjson"}
    )
    events = [json.loads(line) for line in followed.text.splitlines()]
    assert (events[0]["data"], events[-1]["session"]["exit_code"]) == ("YQo=", 2)

    canceled, signalled, listed = (old.start(f"exec sleep {seconds}") for seconds in (777, 888, 999))
    assert old.json("POST", f"/exec/{canceled}/cancel")["canceled"]
    old.json("POST", f"/exec/{signalled}/signal", json={"signal": "SIGKILL"})
    (pid,) = wait_until(
        lambda: [
            one["pid"] for one in old.json("GET", "/processes")["data"] if one["cmdline"] == "sleep 999"
        ],
        "the process",
    )
    succeeded(old.request("POST", f"/processes/{pid}/signal", json={"signal": "SIGTERM"}))
    ends = [old.read_output(one, wait_ms=30_000)["session"]["term_signal"] for one in (signalled, listed)]
    assert (ends, old.json("GET", f"/exec/{listed}")["state"]) == ([9, 15], "exited")
    assert refusal(old.request("GET", "/exec/unknown"))[2] == "session_not_found"


def test_the_old_agent_serves_files(old):
    content = b"needle\n" * 100_000
    assert old.write("d/é", content, create_parents=True, mode="600")["file"]["mode"] == "0600"
    old.write("d/é", b"end", append=True)
    assert (old.read("d/é"), old.read("d/é", offset=2, length=3)) == (content + b"end", b"edl")
    patched = old.json(
        "POST", "/files/patch", json={"path": "d/é", "edits": [{"old_text": "end", "new_text": "fin"}]}
    )
    old.json("POST", "/files/patch", json={"path": "d/new", "content": "x", "expected_revision": "absent"})
    stat = old.json("GET", "/files/stat", params={"path": "d/é", "revision": True})
    assert (stat["revision"], stat["size"]) == (patched["revision"], len(content) + 3)
    assert [one["name"] for one in old.json("GET", "/files/list", params={"path": "d"})["entries"]] == [
        *("new", "é")
    ]
    (match,) = old.json("POST", "/files/search", json={"path": "d", "pattern": "fin"})["matches"]
    assert (match["path"], match["line"]) == ("/home/user/d/é", 100_001)
    changes = old.json("GET", "/changes", params={"path_prefix": "/home/user/d/", "hash": True})["data"]
    assert [(one["change"], one["sha256"]) for one in changes][1:] == [("added", stat["revision"])]
    assert refusal(old.request("DELETE", "/files", params={"path": "d"}))[2] == "directory_not_empty"
    succeeded(old.request("DELETE", "/files", params={"path": "d", "recursive": True}))
    assert refusal(old.request("GET", "/files", params={"path": "d/é"}))[2] == "path_not_found"


def test_the_old_agent_is_sent_no_name_that_it_would_confuse(old):
    old.sh(r"touch $'caf\xe9' $'caf\ufffd'")
    assert refusal(old.request("DELETE", "/files?path=caf%E9"))[2] == "ambiguous_name"
    assert old.sh("ls | grep -ac caf") == "2"


def test_the_old_agent_serves_terminals_git_and_the_network(old):
    terminal = Terminal(old, rows=30, cols=100)
    old.json("POST", f"{terminal.path}/resize", json={"rows": 40, "cols": 90})
    terminal.type("stty size\n")
    terminal.expect("40 90")
    with terminal.attach(f"offset={terminal.offset}&output_format=binary") as socket:
        socket.send(b"echo is $((6 * 7)); exit 3\n")
        *output, end = socket
    assert b"is 42" in b"".join(part[8:] for part in output)
    assert json.loads(end)["session"]["exit_code"] == 3

    old.sh("git init -q repo; touch repo/file")
    assert old.json("POST", "/git/commit", json={"path": "repo", "message": "one"})["exit_code"] == 0
    assert old.json("GET", "/git/status", params={"path": "repo"})["clean"]

    with serving(Pages) as site:
        fetch = f"curl -fsS http://{HOST}:{site.port}/reached"
        assert old.sh(fetch) == "/reached"
        old.json("PUT", "/egress", json={"mode": "none"})
        assert (old.run(fetch).exit_code != 0, len(site.seen)) == (True, 1)


def test_the_old_agent_is_suspended_forked_and_resized(upgraded, old):
    counter = upgraded[1].adopted
    old.suspend(durable=True)
    assert (old.resume()["memory_restored"], counter.next()) == (True, 1)
    copy = old.fork()
    assert (counter.next(copy), counter.next()) == (2, 2)
    assert copy.sh("hostname") != old.sh("hostname")
    assert copy.result("/caps", "PATCH", memory_mib=2560)["memory"]["applied_mib"] == 2560


@pytest.mark.heavy
def test_the_old_agent_runs_a_burst_and_is_saved_as_a_template(upgraded, old):
    server = upgraded[0]
    copy = old.fork()
    copy.sh("touch doomed")
    burst = copy.run("rm doomed; echo burst >made", burst="always", burst_memory_mib=1024)
    assert (burst.burst["applied"], copy.sh("cat made; ! test -e doomed")) == (True, "burst")
    contents.finish_build(
        server, copy.json("POST", "/save-as-template", json={"template_slug": "saved"})["build"]
    )
    assert server.open(template="saved").read("made") == b"burst\n"


@pytest.mark.heavy
def test_a_failed_apply_is_finished_only_by_an_agent_that_keeps_newer_files(old):
    copy = old.fork()
    copy.sh("sudo mkdir /opt/z; sudo mount -t tmpfs -o size=1M tmpfs /opt/z")
    script = "echo burst >made; sudo dd if=/dev/urandom of=/opt/z/large bs=1M count=2"
    burst = {"session_id": "once", "burst": "always", "burst_memory_mib": 1024}
    assert copy.run(script, **burst).burst["error"]["code"] == "burst_apply_failed"
    copy.sh("echo mine >made; sudo umount /opt/z")
    assert "keyvm ws upgrade" in copy.run(script, **burst).burst["error"]["message"]
    copy.result("/upgrade")
    assert copy.run(script, **burst).burst["conflict_paths"] == ["/home/user/made"]
    assert copy.sh("cat made made.burst-*") == "mine\nburst"


def test_the_old_agent_parks_and_is_upgraded(upgraded):
    server, written = upgraded
    server.kill(signal.SIGTERM)
    server.env |= {"KEYVM_FREEZE_AFTER_SECONDS": "1", "KEYVM_HIBERNATE_AFTER_SECONDS": "2"}
    workspace = contents.wake(server.start(), "earlier/idle")
    workspace.wait_for(residency="hibernated")
    assert written.idle.next() == 1
    workspace.sh("echo kept | tee file >/tmp/file")
    assert workspace.result("/upgrade")["upgrade"] == "applied"
    assert (workspace.sh("cat file /tmp/file"), workspace.view()["upgrade_available"]) == ("kept\nkept", None)
    assert workspace.result("/rollback", checkpoint="before-upgrade")["memory_restored"]
    assert written.idle.next() == 2


@pytest.fixture(scope="module")
def carried(release, settings, tmp_path_factory):
    """Exports and a backup that the release has taken of a home, which is gone by now."""
    folder = tmp_path_factory.mktemp("carried")
    with running(tmp_path_factory.mktemp("home"), **settings | release) as server:
        written = fill(server)
        for name in ("machine", "tree"):
            contents.find(server, f"earlier/{name}").json(
                "POST", "/export", json={"path": str(folder / name)}
            )
        succeeded(server.api.post("/v1/storage/backup", json={"path": str(folder / "backup")}))
    yield folder, written
    shutil.rmtree(folder)


@pytest.mark.heavy
def test_an_export_is_imported(carried, settings, new_daemon):
    folder, written = carried
    daemon = new_daemon(**settings)
    for name in ("machine", "tree"):
        succeeded(daemon.api.post("/v1/workspaces/import", json={"path": str(folder / name)}))
    contents.check_machine(contents.wake(daemon, "earlier/machine"), written.machine)
    contents.check_tree(contents.find(daemon, "earlier/tree"))


@pytest.mark.heavy
def test_a_backup_is_restored(carried, settings, request):
    folder, written = carried
    server = Server(folder / "backup", **settings)
    request.addfinalizer(server.tear_down)
    workspace = contents.wake(server.start(), "earlier/machine")
    contents.check_port_and_secret(workspace, written.machine)
    contents.check_machine(workspace, written.machine)
    contents.check_lodger(server)
    contents.check_cached_steps(server)
    contents.check_tree(contents.find(server, "earlier/tree"))
    contents.check_team(server, written.team)
