"""The four tools, in one sandbox."""

import re
import shlex
import socket

import httpx
import pytest
from mcp_servers.shell.driver import shell_server

pytestmark = pytest.mark.contract


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shell") / "my project"
    (folder / "sub").mkdir(parents=True)
    return folder


@pytest.fixture(scope="module")
def server(shared_daemon, project):
    flags = ["--sandbox", "tools", "--mount", f"{project}:/workspace", "--allow-config-writes"]
    with shell_server(shared_daemon.env, *flags) as shell:
        shell.wait_until_ready()
        yield shell
    shared_daemon.delete_workspaces(keep=shared_daemon.kept)


@pytest.fixture
def shell(server):
    server.ok("cd /workspace")
    return server


def test_there_are_four_tools_with_the_references_arguments(shell, project):
    tools = shell.driver.tools()
    assert {name: set(tool.input_schema["properties"]) for name, tool in tools.items()} == {
        "shell": {"command", "timeout_ms", "description", "run_in_background"},
        "shell_output": {"job_id", "wait_for", "timeout_ms"},
        "shell_kill": {"job_id"},
        "shell_list": set(),
    }
    limit = tools["shell"].input_schema["properties"]["timeout_ms"]
    assert (limit["default"], limit["maximum"]) == (120_000, 600_000)
    assert [bool(tool.annotations.read_only_hint) for tool in tools.values()] == [False, True, False, True]
    assert f"{project} is at /workspace" in tools["shell"].description
    assert len(tools["shell"].description.encode()) < 2048
    assert "timeout_ms" in shell("true", timeout_ms=600_001, is_error=True)


def test_the_directory_persists_and_variables_do_not(shell, project):
    assert (
        shell("cd sub; export A=1; f() { :; }; exit 3")
        == f"[exit code 3]\n[working directory: {project}/sub]"
    )
    assert shell.ok('pwd; echo "${A-unset}"; type -t f || :') == f"{project}/sub\nunset"
    for command in ("cd /tmp; trap 'echo bye' EXIT", "cd /tmp; exec true", "set -eux; cd /tmp; false"):
        shell(command)
        assert shell.ok("pwd; cd /") == "/tmp"
    shell("(cd /usr); cd /var & wait")
    assert shell.ok("pwd") == "/"


def test_of_parallel_calls_the_last_to_finish_sets_the_directory(shell, project):
    shell.ok("mkfifo /tmp/started /tmp/go")
    slow = shell.driver.begin("shell", command="echo >/tmp/started; cat /tmp/go; cd sub")
    assert shell.ok("cat /tmp/started; pwd; cd /usr") == str(project)
    shell.start("echo >/tmp/go")
    slow.result()
    assert shell.ok("pwd") == f"{project}/sub"


def test_paths_are_translated_both_ways_and_files_are_shared(shell, project):
    (project / "in").write_text("from the host")
    assert shell.ok(f"cat {shlex.quote(str(project))}/in") == "from the host"
    assert shell.ok("echo out >out; realpath out; echo /workspace2 /a/workspace") == (
        f"{project}/out\n/workspace2 /a/workspace"
    )
    assert (project / "out").read_text() == "out\n"


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("echo 1; echo 2 >&2; echo 3 # comment", "1\n2\n3"),
        ("cat <<'E'\n$a `b` \\\nE", "$a `b` \\"),
        ("cat; echo 'é 日本'", "é 日本"),
        ("pkill -f unique-words; echo alive", "alive"),
        (f": {'x' * 300_000}; echo long", "long"),
    ],
    ids=["order", "heredoc", "no input", "pkill", "long"],
)
def test_text_runs_as_written(shell, command, output):
    assert shell.ok(command) == output


def test_output_is_bounded_and_failures_are_explained(shell):
    long = shell("seq 200000")
    omitted = int(re.search(r"\[(\d+) bytes omitted\]", long)[1])
    assert long.startswith("1\n2\n")
    assert "\n200000\n[exit code 0]" in long
    assert len(long) < 20_000
    assert omitted + len(long.split("[exit")[0].replace(f"\n[{omitted} bytes omitted]\n", "")) == 1_288_895
    assert "syntax error" in shell("if")
    assert "not UTF-8" in shell(r"printf '\xff'")
    assert shell("echo so far; setsid sleep 777", timeout_ms=2000).startswith("so far\n[timed out")
    assert shell("pgrep -fx 'sleep 777'") == "[exit code 1]"


def test_a_job_is_read_in_pieces_listed_and_killed(shell):
    shell.ok("mkfifo /tmp/more")
    job = shell.start("echo one; cat /tmp/more; setsid sleep 888 & wait", description="a server")
    assert f"one\n[{job}: running]" in shell.read_until(job, "one")
    assert shell.call("shell_output", job_id=job) == f"[{job}: running; no new output]"
    shell.ok("echo two >/tmp/more")
    assert "one" not in shell.read_until(job, "two")
    assert re.search(rf"{job} \[running\] echo one.*# a server", shell.call("shell_list"))
    assert shell.call("shell_kill", job_id=job) == f"{job} has stopped."
    assert shell("pgrep -fx 'sleep 888'") == "[exit code 1]"
    assert "already ended" in shell.call("shell_kill", job_id=job)

    failed = shell.start("seq 100000; exit 4")
    assert "100000\n" in shell.read_until(failed, "exit code 4")
    assert f"{failed} [exit code 4]" in shell.call("shell_list")
    for tool in ("shell_output", "shell_kill"):
        for unknown in ("job-00000000", "../x"):
            assert "job_not_found" in shell.call(tool, job_id=unknown, is_error=True)


def test_a_command_does_not_run_when_its_directory_is_gone(shell, project):
    shell.ok("mkdir doomed; cd doomed")
    (project / "doomed").rmdir()
    assert f"{project}/doomed is gone" in shell("touch stray", is_error=True)
    assert shell.ok("pwd") == str(project)
    assert not (project / "stray").exists()


def test_a_denied_host_is_named_with_the_output(shell):
    assert "[Network access to host.keyvm.internal was denied" in shell("curl -s host.keyvm.internal")


def test_the_middle_of_long_output_is_in_the_file_that_the_remark_names(shell):
    assert "whole output" not in shell("seq 2000")
    job = shell.start("seq 1500000")
    for result in (shell("seq 1500000"), shell.call("shell_output", job_id=job, wait_for="end")):
        assert "\n750000\n" not in result
        path = re.search(r"whole output is in (\S+)", result)[1]
        assert shell.ok(f"seq 1500000 | cmp - {path} && sed -n 750000p {path}") == "750000"


def test_output_can_be_waited_for(shell):
    job = shell.start("mkfifo ~/go; echo ready; read <~/go; echo one; read <~/go; echo two; exit 3")
    assert shell.call("shell_output", job_id=job, wait_for="output") == f"ready\n[{job}: running]"
    assert "running; no new output" in shell.call("shell_output", job_id=job, wait_for="end", timeout_ms=50)
    for wait_for, result in (("output", f"one\n[{job}: running]"), ("end", f"two\n[{job}: exit code 3]")):
        waiting = shell.driver.begin("shell_output", job_id=job, wait_for=wait_for)
        shell.ok("echo >~/go")
        assert waiting.result().content[0].text == result


def test_a_server_gets_a_url_on_the_hosts_loopback(shell, project):
    (project / "page").write_text("hello")
    job = shell.start("python3 -m http.server --bind 127.0.0.1 5432 &>/dev/null")
    result = shell.call("shell_output", job_id=job, wait_for="output")
    port = int(re.search(r"Port 5432 is listening.* http://localhost:(\d+)/", result)[1])
    # A program on the host that looks for its database must not find the sandbox.
    assert port != 5432
    assert httpx.get(f"http://localhost:{port}/page", trust_env=False, timeout=60).text == "hello"
    assert shell("true") == "[exit code 0]"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))
    shell.call("shell_kill", job_id=job)
    socket.create_server(("127.0.0.1", port)).close()
