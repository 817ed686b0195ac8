"""A project and its sandbox, as a release set them up, under today's code."""

import json
import signal
import subprocess

import pytest
from client.support import KEYVM, keyvm
from mcp_servers.shell.driver import Shell, shell_server
from mcp_servers.workspaces.driver import connect
from releases.history import RELEASES, check_out, short

from keyvm.common.home import cache_folder

HISTORY = """
git init -qb main; git config user.name a; git config user.email a@b.test; git commit -q --allow-empty -m one
git remote add origin https://example.test/a; git update-ref refs/remotes/origin/theirs HEAD
"""


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["saved", "running"])
@pytest.mark.parametrize("commit", RELEASES, ids=short)
def test_a_releases_sandbox_keeps_its_files_and_jobs(new_daemon, tmp_path_factory, commit, ending):
    daemon = new_daemon(**check_out(commit, tmp_path_factory.mktemp("release")))
    project = tmp_path_factory.mktemp("project")
    subprocess.run(["bash", "-ec", HISTORY], cwd=project, check=True)

    library = tmp_path_factory.mktemp("library")
    home = {"HOME": str(tmp_path_factory.mktemp("user")), "KEYVM_CACHE": str(cache_folder())}

    def init(*flags):
        command = [*KEYVM, "init", "claude-code", *flags]
        subprocess.run(command, cwd=project, env=home | daemon.env | {"HOME": home["HOME"]}, check=True)
        entry = json.loads((project / ".mcp.json").read_text())["mcpServers"]["keyvm-shell"]
        return [entry["command"], *entry["args"]]

    command = init(
        "--sandbox", "old", "--private", "cache", "--mount", ".:/workspace", "--mount", f"{library}:/library"
    )
    with connect(daemon.env, command) as driver:
        Shell(driver).ok("echo kept | tee ~/note cache/note")
        job = Shell(driver).start("echo started; sleep 999")
    daemon.kill(ending)
    del daemon.env["PYTHONPATH"]
    daemon.start()

    for arguments in (lambda: command, init):
        with connect(daemon.env, arguments(), cwd=project) as driver:
            shell = Shell(driver)
            assert "keyvm ws upgrade old" in shell("touch /library/file")
            (library / "file").unlink()
            assert shell.ok(f"cat ~/note {project}/cache/note; git switch -q theirs") == "kept\nkept"
            assert "Read-only" in shell("echo x >.envrc")
            assert f"[{job}: running]" in shell.call("shell_output", job_id=job)

    keyvm(daemon, "ws", "upgrade", "old")
    with shell_server(daemon.env, "--sandbox", "old", "--mount", project, "--auto-private") as shell:
        output = shell("cat cache/note; touch node_modules/x && rm -rf node_modules")
    assert "kept\n[exit code 0]" in output
    assert f"was made with {project} at /workspace" in output
