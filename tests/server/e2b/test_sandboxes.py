"""A sandbox's life, through E2B's own SDK."""

import subprocess

import e2b
import httpx
import pytest
from client.support import KEYVM, eventually, examples
from e2b import Sandbox, SandboxQuery, Template, wait_for_file

pytestmark = pytest.mark.single_host


def out(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def workspace_of(client, sandbox):
    return client.get(f"e2b/{sandbox.sandbox_id}")


def visit(sandbox, port, **headers):
    host = sandbox.get_host(port)
    address = f"http://127.0.0.1:{host.rpartition(':')[2]}"
    return httpx.get(address, headers={"Host": host, **headers}, trust_env=False)


def serve(sandbox):
    sandbox.commands.run("python3 -m http.server 8000", background=True, timeout=0).disconnect()
    out(sandbox, "until curl -s localhost:8000; do sleep .05; done")


def test_it_is_a_workspace_that_is_listed_paused_forked_and_killed(create, client, daemon):
    first = create(metadata={"team": "a b&c=%"}, envs={"TOKEN": "hush-hush"}, memory_mb=512, cpu_count=1)
    assert workspace_of(client, first).view.labels == {"team": "a b&c=%"}
    counter = first.commands.run("sleep 600", background=True, timeout=0)
    assert (first.pause(), first.pause(), first.is_running()) == (True, False, False)
    with pytest.raises(e2b.SandboxNotRunningException):
        counter.wait()
    with pytest.raises(e2b.SandboxNotRunningException):
        first.files.read("/etc/hostname")
    info = first.get_info()
    assert (info.state, info.memory_mb, info.cpu_count, info.template_id) == ("paused", 512, 1, "minimal")
    assert workspace_of(client, first).view.observed_state == "suspended"

    first = Sandbox.connect(first.sandbox_id)
    copies = first.fork(count=2)
    assert [(out(one, "echo $TOKEN"), one.commands.list()[0].pid) for one in copies] == [
        ("hush-hush", counter.pid)
    ] * 2
    create()
    pages = Sandbox.list(SandboxQuery(metadata={"team": "a b&c=%"}), limit=2)
    listed = [[one.sandbox_id for one in pages.next_items()] for _ in range(2)]
    assert (len(listed[0]), listed[1], pages.has_next) == (2, [first.sandbox_id], False)
    assert Sandbox.list(SandboxQuery(state=[e2b.SandboxState.PAUSED])).next_items() == []
    assert 0 < first.get_metrics()[0].mem_used < first.get_metrics()[0].mem_total == 512 << 20

    assert (first.kill(), first.kill(), first.is_running()) == (True, False, False)
    with pytest.raises(e2b.SandboxNotFoundException):
        first.get_info()
    assert b"hush-hush" not in b"".join(file.read_bytes() for file in daemon.home.glob("keyvm.db*"))


def test_a_timeout_ends_or_pauses_it_and_spares_what_was_opened_by_key(create, client):
    ending = create()
    pausing = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    kept = workspace_of(client, ending).fork("e2b/" + "a" * 20)
    ended = workspace_of(client, ending)
    pausing.files.write("note", "kept")
    for one in (ending, pausing):
        one.set_timeout(1)
    eventually(lambda: ended.refresh().observed_state == "deleted")
    eventually(lambda: workspace_of(client, pausing).view.observed_state == "suspended")
    assert (ended.view.ended_reason, pausing.get_info().state) == ("timeout", "paused")
    assert (out(pausing, "cat note"), pausing.get_info().state) == ("kept", "running")

    again = client.open(ended.key, template="minimal")
    for name in ("a" * 20, ending.sandbox_id, kept.id):
        assert (Sandbox.kill(name), Sandbox.delete_snapshot(name)) == (False, False)
        with pytest.raises(e2b.SandboxNotFoundException):
            Sandbox.set_timeout(name, 0)
    assert [one.sandbox_id for one in Sandbox.list().next_items()] == [pausing.sandbox_id]
    assert {kept.refresh().observed_state, again.refresh().observed_state} == {"running"}


def test_a_snapshot_has_the_memory_and_outlives_its_sandbox(create, sandbox, name):
    sleeper = sandbox.commands.run("sleep 600", background=True, timeout=0)
    snapshot = sandbox.create_snapshot(name)
    assert [one.names for one in sandbox.list_snapshots().next_items()] == [[name]]
    sandbox.kill()
    for template in (name, snapshot.snapshot_id):
        assert create(template).commands.list()[0].pid == sleeper.pid
    assert (Sandbox.delete_snapshot(snapshot.snapshot_id), Sandbox.delete_snapshot(name)) == (True, False)


def test_a_repeated_create_makes_one_and_network_rules_become_the_policy(create, client):
    network = {"allow_out": ["example.com"], "deny_out": [e2b.ALL_TRAFFIC]}
    sandbox, same = (create(network=network, idempotency_key="once") for _ in range(2))
    assert (sandbox.sandbox_id, sandbox.get_info().network["allow_out"]) == (same.sandbox_id, ["example.com"])
    assert workspace_of(client, sandbox).egress().mode == "allowlist"
    sandbox.update_network({"allow_internet_access": False})
    assert workspace_of(client, sandbox).egress().mode == "none"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"network": {"deny_out": ["192.0.2.1"]}}, "denyOut"),
        ({"network": {"mask_request_host": "a"}}, "maskRequestHost"),
        ({"volume_mounts": {"/v": "v"}}, "volume_mounts"),
        ({"template": "minimal:v2"}, "tag"),
        ({"lifecycle": {"on_timeout": {"action": "pause", "mode": "filesystem"}}}, "drops the memory"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(create, client, options, named):
    with pytest.raises(e2b.SandboxException, match=f"{named}.* is not supported"):
        create(**options)
    assert client.list_workspaces(prefix="e2b").data == []


def test_ports_are_open_on_loopback_unless_they_are_private(create):
    public, private = create(), create(network={"allow_public_traffic": False})
    for one in (public, private):
        serve(one)
    assert (visit(public, 8000).status_code, visit(private, 8000).status_code) == (200, 403)
    for owner, status in ((private, 200), (public, 401)):
        token = {"E2B-Traffic-Access-Token": owner.traffic_access_token}
        assert visit(private, 8000, **token).status_code == status
    assert (visit(public, 8001).status_code, visit(public, 61004).status_code) == (502, 401)
    public.pause()
    assert visit(public, 8000).status_code == 502


def test_a_template_is_built_from_steps(create, tmp_path, name):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/a b.txt").write_text("copied")
    steps = (
        Template(file_context_path=tmp_path)
        .from_template("minimal")
        .set_envs({"GREETING": 'say "hi" \\'})
        .set_workdir("/srv/app")
        .copy("site", "www")
        .run_cmd("whoami >who; echo $HOME >>who")
        .set_start_cmd("echo started >>/tmp/up", wait_for_file("/tmp/up"))
    )
    lines = []
    assert not Template.exists(name)
    Template.build(steps, name, memory_mb=768, on_build_logs=lambda entry: lines.append(entry.message))
    assert Template.exists(name)
    assert any(f"Built {name}@1" in line for line in lines), lines
    sandbox = create(name)
    shown = out(sandbox, 'echo "$GREETING"; pwd; cat who /tmp/up; stat -c %U www/a*; cat www/a*')
    assert shown.splitlines() == [
        'say "hi" \\',
        "/srv/app",
        "user",
        "/home/user",
        "started",
        "user",
        "copied",
    ]
    assert sandbox.get_info().memory_mb == 768
    with pytest.raises(e2b.BuildException, match="exit"):
        Template.build(Template().from_template("minimal").run_cmd("exit 3"), name)


def test_the_guides_code_runs(create):
    subprocess.run([KEYVM[0], "-c", "\n".join(examples("e2b.md", "python"))], check=True)
