"""Helpers for the tests of the client, the MCP server and the command line."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest
from harness import kill_and_wait, wait_until

from keyvm import Client, KeyvmError

ROOT = Path(__file__).parents[2]
KEYVM = [sys.executable, "-m", "keyvm"]


def examples(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.M | re.S)
    assert blocks, f"{page} has no {language} examples"
    return blocks


def eventually(condition, seconds=30):
    return wait_until(condition, "the condition to hold", seconds)


def kill_machine(daemon, workspace_id):
    """As a crash of the host would, and wait until the daemon has noticed."""
    (pid,) = daemon.machine_pids(workspace_id)
    kill_and_wait(pid)
    eventually(lambda: daemon.api.get(f"/v1/workspaces/{workspace_id}").json()["observed_state"] != "running")


def keyvm(daemon, *arguments, code=0, input=b"", env=(), **options):
    env = daemon.env | dict(env)
    ended = subprocess.run([*KEYVM, *arguments], env=env, input=input, capture_output=True, **options)
    assert ended.returncode == code, ended.stderr.decode()
    return ended


def as_json(daemon, *arguments, **options):
    return json.loads(keyvm(daemon, *arguments, "--json", **options).stdout)


@contextlib.contextmanager
def refused(reason):
    """Yields a holder of the error, which must name a next step."""
    with pytest.raises(KeyvmError) as caught:
        yield caught
    assert (caught.value.reason or caught.value.code) == reason, caught.value
    assert caught.value.hint


def client_of(daemon):
    return Client(api_url=daemon.url, api_key=daemon.api_key)


def sh(workspace, script, **options):
    done = workspace.commands.run(script, **options)
    assert done.exit_code == 0, done
    return done.stdout.strip()


def type_and_await(terminal, keys, answer):
    os.write(terminal, keys)
    seen = b""
    while answer not in seen:
        assert select.select([terminal], [], [], 40)[0], seen
        seen += os.read(terminal, 65536)
