"""What must work on macOS and Windows too. It starts no machine and uses none of the Linux fixtures."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys

import mcp
import pytest

KEYVM = [sys.executable, "-m", "keyvm"]
LINUX_ONLY = ["host.requirements", "host.jail", "process", "images.debian.mirror", "images.oci.skopeo"]


@pytest.fixture
def env(tmp_path):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("KEYVM", "SHARD"))}
    env = inherited | {"KEYVM_HOME": str(tmp_path / "home"), "KEYVM_RUNTIME": "microsandbox"}
    yield env
    subprocess.run([*KEYVM, "stop"], env=env, check=True)


def test_nothing_on_the_way_to_microsandbox_loads_what_needs_linux():
    portable = ["server.daemon", "cli.app", "mcp.server", "mcp.shell.server", "runtimes.microsandbox.runtime"]
    program = f"import sys, {', '.join(f'keyvm.{name}' for name in portable)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    linux_only = {importlib.util.find_spec(f"keyvm.runtimes.{name}").name for name in LINUX_ONLY}
    assert linux_only.isdisjoint(loaded)


def test_the_daemon_starts_and_both_servers_answer(env):
    async def tools(*arguments):
        server = mcp.StdioServerParameters(command=KEYVM[0], args=[*KEYVM[1:], *arguments], env=env)
        async with mcp.Client(server) as client:
            return [tool.name for tool in (await client.list_tools()).tools]

    subprocess.run([*KEYVM, "ws", "ls"], env=env, check=True)
    status = json.loads(subprocess.check_output([*KEYVM, "status", "--json"], env=env))
    assert (status["runtime"], status["isolation"]) == ("microsandbox", "virtual_machine")
    assert "workspace_open" in asyncio.run(tools("mcp"))
    assert "shell" in asyncio.run(tools("shell-mcp", "--sandbox", "a", "--image", "docker-archive:/absent"))
