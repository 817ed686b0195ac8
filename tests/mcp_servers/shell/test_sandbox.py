"""Flags, and a sandbox's life across servers."""

import subprocess

import pytest
from client.support import KEYVM
from mcp_servers.shell.driver import shell_server
from mcp_servers.workspaces.driver import connect
from resources.egress.servers import Echo, serving
from runtimes.images.building import Image, layer, write_layout
from runtimes.images.conftest import debian, shared_shelf
from runtimes.images.systems import like_alpine

__all__ = ["debian", "shared_shelf"]


def run(env, *flags):
    command = [*KEYVM, "shell-mcp", *map(str, flags)]
    return subprocess.run(command, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.heavy
def test_a_sandbox_outlives_its_server_and_other_flags_destroy_nothing(daemon, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "docs").mkdir()
    (tmp_path / "app/.env").write_text("secret")
    flags = [
        "--sandbox",
        "kept",
        "--mount",
        f"{tmp_path}/app:/workspace",
        "--mount",
        f"{tmp_path}/docs:/docs:ro",
    ]
    flags += ["--hide", ".env", "--private", "node_modules", "--network", "none", "--template", "minimal"]
    assert "not made yet" in run(daemon.env, *flags, "--check").stdout
    assert daemon.api.get("/v1/workspaces", params={"key": "kept"}).json()["data"] == []
    assert "ready" in run(daemon.env, *flags, "--prepare").stdout
    with shell_server(daemon.env, *flags) as shell:
        shell.ok("echo mine >~/note; touch node_modules/x; ! cat .env && ! touch /docs/x")
        job = shell.start("echo hello; sleep 999")
    assert list((tmp_path / "app/node_modules").iterdir()) == []

    checked = run(daemon.env, *flags, "--memory", "1G", "--check")
    assert "change its memory from 2048 MiB to 1024 MiB" in checked.stdout
    with shell_server(daemon.env, *flags[:2], "--mount", tmp_path, "--image", "other", "--disk", 1) as shell:
        message = shell("true", is_error=True)
    assert all(f"- --{flag}:" in message for flag in ("image", "mount", "disk"))

    with shell_server(daemon.env | {"KEYVM_SHELL_SANDBOX": "kept"}) as shell:
        assert f"{tmp_path}/app is at /workspace" in shell.driver.tools()["shell"].description
        assert shell.ok("cat ~/note") == "mine"
        assert f"hello\n[{job}: running]" in shell.read_until(job, "hello")
        daemon.delete_workspaces()
        assert "sandbox_deleted" in shell("true", is_error=True)
        assert shell.ok("! cat ~/note .env 2>/dev/null; pwd") == f"{tmp_path}/app"
    assert daemon.open("kept").view()["egress"]["mode"] == "none"


@pytest.mark.contract
@pytest.mark.slow_when_emulated
def test_settings_change_and_the_disk_stays(user, tmp_path, needs):
    needs("guarded_mounts")
    project = tmp_path / "project"
    user.sh(tmp_path, "mkdir project data; echo secret >project/.env; echo rows >data/table")

    def after(*flags):
        user.init(project, "--template", "minimal", *flags)
        return user.agent(project)

    with after() as shell:
        shell.ok("echo kept | tee ~/note node_modules/note")
        job = shell.start("sleep 999")
    with after("--mount", "../data:/data", "--hide", ".env", "--private", "cache", "--memory", "1G") as shell:
        assert "changed the sandbox's memory from 2048 MiB to 1024 MiB, and its mounts" in shell("true")
        assert shell.ok("! cat .env 2>/dev/null && touch /data/new cache/new && cat /data/table") == "rows"
        assert "1024 MiB memory" in user.sh(project, "keyvm shell-mcp --check")
        assert "running" in shell.call("shell_output", job_id=job)
    assert user.sh(tmp_path, "ls data project/cache").split() == ["data:", "new", "table", "project/cache:"]
    with after("--mount", "../data:/data:ro", "--cpus", "1") as shell:
        assert "its mounts have changed" in shell("true")
        assert shell.ok("! touch /data/more 2>/dev/null && nproc") == "1"
        assert "lost" in shell.call("shell_output", job_id=job)
    with after("--reset") as shell:
        assert f"have hidden {project}/.env" in shell("true")
        assert shell.ok("! cat /data/table .env 2>/dev/null && cat ~/note node_modules/note") == "kept\nkept"


@pytest.mark.contract
@pytest.mark.slow_when_emulated
def test_an_images_user_runs_the_commands_and_owns_the_mount(daemon, debian, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/own").touch(mode=0o600)
    image = Image(like_alpine(debian), layer(), User="app", Env=["PATH=/opt:/bin"])
    flags = [
        "--sandbox",
        "image",
        "--allow-config-writes",
        "--image",
        write_layout(tmp_path / "layout", a=image),
    ]
    with shell_server(daemon.env | {"KEYVM_SHELL_MOUNT": f"{tmp_path}/app:/w"}, *flags) as shell:
        assert shell.ok("id -un; stat -c %U own; echo $PATH; echo new >own").split() == [
            "app",
            "app",
            "/opt:/bin",
        ]
    assert (tmp_path / "app/own").read_text() == "new\n"


def test_the_handshake_does_not_wait_for_a_pull_and_a_wrong_image_can_be_corrected(daemon, tmp_path):
    with serving(Echo) as registry:
        flags = ["--sandbox", "late", "--image", f"127.0.0.1:{registry.port}/app"]
        with shell_server(daemon.env, *flags, "--mount", f"{tmp_path}:/w") as shell:
            assert len(shell.driver.tools()) == 4
            assert "could not be reached" in shell("true", is_error=True)
    with shell_server(daemon.env, "--sandbox", "late", "--mount", f"{tmp_path}/new:/w") as shell:
        assert "has no folder" in shell("true", is_error=True)
        (tmp_path / "new").mkdir()
        assert shell.ok("whoami") == "user"


@pytest.mark.heavy
def test_a_full_disk_is_explained_and_the_next_call_works(emulated):
    with shell_server(
        emulated.env, "--sandbox", "small", "--disk", "1G", "--memory", "512", "--cpus", "1"
    ) as shell:
        assert shell.ok("nproc") == "1"
        assert "larger --disk" in shell("fallocate -l 2G big")
        shell.ok("rm big")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "--sandbox"),
        (["--mount", "/a:w"], "HOST:GUEST"),
        (["--mount", "/a:/w", "--hide", "../x"], "not inside"),
        (["--hide", ".env"], "Add --mount"),
        (["--mount", "/a", "--hide", "x", "--share", "x"], "undoes"),
        (["--network", "none", "--allow", "a.test"], "no effect"),
        (["--allow", "https://a.test"], "no scheme"),
        (["--image", "a", "--template", "b"], "one of them"),
        (["--secret", "lower"], "--secret"),
        (["--project", "/"], "not set up"),
        (["--memory", "lots"], "--memory 4G"),
    ],
)
def test_bad_flags_end_the_server_before_it_starts_anything(new_daemon, flags, named):
    daemon = new_daemon(start=False)
    result = run(daemon.env, *(["--sandbox", "x"] if flags else []), *flags)
    assert (result.returncode, result.stdout, daemon.home.exists()) == (2, "", False)
    assert named in result.stderr


def test_an_agent_on_the_other_server_has_a_sandbox_only_if_it_is_pinned_to_it(daemon, key, tmp_path):
    (tmp_path / "private").write_text("the project")
    mount = f"{tmp_path}:/project"
    assert (
        "ready"
        in run(daemon.env, "--sandbox", key, "--mount", mount, "--template", "minimal", "--prepare").stdout
    )
    given = daemon.open(mounts=[{"host_path": str(tmp_path), "guest_path": "/project"}])
    read = {"command": "cat /project/private"}
    with connect(daemon.env) as agent:
        assert key not in str(agent.call("workspace_list"))
        assert agent.error("exec", workspace_key=key, **read)["reason"] == "host_folders"
        assert agent.error("workspace_open", workspace_key="copy", like=key)["code"] == "not_found"
        assert agent.call("exec", workspace_key=given.key, **read)["stdout"] == "the project"
    with connect(daemon.env | {"KEYVM_WORKSPACE_KEY": key}) as agent:
        assert agent.call("exec", **read)["stdout"] == "the project"
