"""Events, watches, lists of commands and metrics, none of which keeps a workspace awake."""

import asyncio
import json
import queue
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from client.support import KEYVM, as_json, client_of, eventually, examples, keyvm, refused, sh
from resources.templates.recipes import build

from keyvm.features.events.log import EventLog
from keyvm.store.records import now
from keyvm.store.sqlite import SqliteStore


def events_until(client, after, last, key=None):
    seen = []
    client.events.follow(lambda event: seen.append(event) or event.type == last, after=after, key=key)
    return seen


def test_a_workspaces_life_is_told_in_order_and_can_be_resumed(daemon, client, key):
    start = client.events.read().cursor
    workspace = client.open(key, template="minimal", egress={"mode": "none"})
    server = workspace.commands.start("python3 -m http.server 8000; exit 3")
    opened = events_until(client, start, "port.opened", key)[-1]
    assert (opened.data, opened.workspace_id) == ({"port": 8000}, workspace.id)
    workspace.ports.expose(8000)
    sh(
        workspace,
        "for _ in 1 2 3; do getent hosts denied.example; done; pkill -xf 'python3 -m http.server 8000'",
    )
    events_until(client, opened.cursor, "port.closed", key)
    workspace.suspend()
    workspace.delete()
    seen = events_until(client, start, "workspace.deleted", key)
    types = [event.type for event in seen]
    lifecycle = [name.removeprefix("workspace.") for name in types if name.startswith("workspace.")]
    assert [name for name in lifecycle if name not in ("parked", "woke")] == [
        "starting",
        "running",
        "suspending",
        "suspended",
        "deleting",
        "deleted",
    ]
    assert [event.data["host"] for event in seen if event.type == "network.denied"] == ["denied.example"]
    ended = [one.data for one in seen if one.data.get("session_id") == server.session_id]
    assert [one["exit_code"] for one in ended] == [3]
    assert {"port.exposed", "operation.succeeded"} <= set(types)
    assert "http.server" not in str(seen)
    assert events_until(client, opened.cursor, "workspace.deleted", key) == seen[seen.index(opened) + 1 :]

    headers = {"Accept": "text/event-stream", "Last-Event-ID": str(seen[-2].cursor)}
    with daemon.api.stream("GET", "/v1/events", params={"key": key}, headers=headers) as stream:
        lines = stream.iter_lines()
        assert (next(lines), json.loads(next(lines)[6:])["type"]) == (
            f"id: {seen[-1].cursor}",
            "workspace.deleted",
        )
    assert f"port.opened {key} port=8000" in keyvm(daemon, "events", key).stdout.decode()
    with refused("cursor_expired"):
        client.events.read(after=1 << 40)


def test_a_build_is_told_and_its_template_is_not_missing_meanwhile(client, name, key):
    start = client.events.read().cursor
    queued = client.templates.build(
        name, {"base": "minimal", "build": {"steps": [{"name": "a", "run": "sleep 99"}]}}
    )
    with refused("template_not_found") as caught:
        client.open(key, template=name)
    assert ("still being built" in caught.value.message, caught.value.details["build_id"]) == (
        True,
        queued.id,
    )
    client.templates.cancel(queued.id)
    assert build(client, name, publish=False).state == "succeeded"
    told = [
        (one.type, one.workspace_id)
        for one in events_until(client, start, "build.succeeded")
        if one.data.get("template") == name
    ]
    assert {("build.queued", None), ("build.canceled", None), ("build.building", None)} <= set(told)


def test_old_events_go_and_their_cursor_is_refused(tmp_path):
    async def story():
        await store.migrate()
        log = EventLog(store)
        for project in "abab":
            log.add(project, "tried", {})
        await log.flush()
        assert [event.cursor for event in (await log.read("a", 0, 10, 0)).data] == [1, 3]
        await store.trim_events(now() + timedelta(days=1), 1000)
        with refused("cursor_expired"):
            await log.read("a", 1, 10, 0)
        log.add("a", "tried", {})
        await log.flush()
        assert [event.cursor for event in (await log.read("a", 3, 10, 0)).data] == [5]

    store = SqliteStore(tmp_path / "keyvm.db")
    asyncio.run(story())
    store.close()


@pytest.mark.contract
@pytest.mark.single_host
@pytest.mark.slow_when_emulated
def test_watching_lets_a_workspace_park_and_misses_nothing(drowsy, key):
    changes = queue.Queue()

    def take(change):
        changes.put((change.type, change.path))
        return change.path == "end"

    def until(last):
        return [*iter(lambda: changes.get(timeout=60), last), last]

    with client_of(drowsy) as client, ThreadPoolExecutor() as pool:
        workspace = client.open(key, template="minimal")
        sh(workspace, "mkdir watched")
        watching = pool.submit(workspace.files.watch, "watched", take, on_ready=lambda: changes.put("ready"))
        try:
            until("ready")
            sh(workspace, "mkdir -p a/b && echo 1 >a/b/c", cwd="watched")
            assert ("created", "a/b") in until(("created", "a/b/c"))

            def is_hibernated():
                assert workspace.commands.list()[0].command == "mkdir -p a/b && echo 1 >a/b/c"
                return workspace.metrics().residency == "hibernated"

            eventually(is_hibernated)
            assert (workspace.metrics().cpu_millis, workspace.metrics().memory_used_bytes) == (0, None)
            sh(workspace, "mv a moved; sleep .3; rm moved/b/c", cwd="watched")
            assert ("moved_away", "a") in until(("deleted", "moved/b/c"))
        finally:
            workspace.files.write("watched/end", "")
        watching.result(60)


def test_commands_are_listed_with_their_logs_and_what_they_use(daemon, client, key):
    workspace = client.open(key, template="minimal")
    idle = workspace.metrics()
    sh(workspace, "head -c 50M /dev/zero >large; echo earlier")
    assert keyvm(daemon, "ws", "logs", key).stdout == b"earlier\n"
    program = (
        "import os; held = b'x' * (200 << 20); print('ready', flush=True)\n"
        "while not os.path.exists('stop'): pass\nprint('done')"
    )
    busy = workspace.commands.start(["python3", "-c", program])
    with subprocess.Popen([*KEYVM, "ws", "logs", key, "-f"], env=daemon.env, stdout=subprocess.PIPE) as logs:
        try:
            assert logs.stdout.readline() == b"ready\n"
            listed = as_json(daemon, "ws", "commands", key)
            assert [(one["command"][:7], one["exit_code"]) for one in listed] == [
                ("python3", None),
                ("head -c", 0),
            ]
            assert listed[0]["session_id"] == busy.session_id
            (used,) = as_json(daemon, "ws", "stats", key)
            assert used["memory_used_bytes"] > idle.memory_used_bytes + (150 << 20)
            assert used["disk_used_bytes"] > idle.disk_used_bytes + (45 << 20)
            eventually(lambda: workspace.metrics().cpu_millis > 100)
        finally:
            workspace.files.write("stop", "")
        assert (logs.stdout.read(), logs.wait()) == (b"done\n", 0)


@pytest.mark.parametrize("page", ["events.md", "files.md"])
def test_the_pages_code_runs(daemon, tmp_path, page):
    env = daemon.env | {"KEYVM_API_URL": daemon.url, "KEYVM_API_KEY": daemon.api_key}
    subprocess.run([KEYVM[0], "-c", "\n".join(examples(page, "python"))], env=env, cwd=tmp_path, check=True)


def test_a_daemon_that_stops_under_a_follower_logs_no_fault(new_daemon):
    daemon = new_daemon()
    with daemon.api.stream("GET", "/v1/events", headers={"Accept": "text/event-stream"}) as stream:
        lines = stream.iter_lines()
        assert next(lines).startswith("id: ")
        keyvm(daemon, "stop")
    assert "Traceback" not in daemon.log
    daemon.start()
