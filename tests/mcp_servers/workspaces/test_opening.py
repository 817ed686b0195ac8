"""A server answers its client's first requests from a recording, and takes back a list that was outdated."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

pytestmark = pytest.mark.single_host

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
# This keyvm never gets as far as its MCP server.
WITHOUT_SDK = """import sys, threading, keyvm.cli
class Stall:
    def find_spec(self, name, *_):
        name == "mcp" and threading.Event().wait()
sys.meta_path.insert(0, Stall())
keyvm.cli.main()"""


class Wire:
    def __init__(self, server):
        self._server = server

    def send(self, method, **fields):
        print(json.dumps({"jsonrpc": "2.0", "method": method, **fields}), file=self._server.stdin, flush=True)

    def next(self):
        return json.loads(self._server.stdout.readline())

    def open(self):
        self.send("initialize", id=0, params=HELLO)
        assert self.next()["result"]["capabilities"]["tools"]["listChanged"]
        self.send("notifications/initialized")
        return self.tools("first")

    def tools(self, number):
        self.send("tools/list", id=number)
        answer = self.next()
        assert answer["id"] == number
        return {tool["name"]: tool for tool in answer["result"]["tools"]}


@pytest.fixture
def start(daemon, tmp_path):
    @contextmanager
    def started(*arguments, program=("-m", "keyvm"), **env):
        command = [sys.executable, *program, *arguments]
        env = daemon.env | {"KEYVM_CACHE": str(tmp_path)} | env
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen(command, env=env, cwd=tmp_path, text=True, **pipes) as server:
            try:
                yield Wire(server)
            finally:
                server.terminate()
        assert server.returncode == 0

    return started


@pytest.mark.parametrize("server", ["mcp", "shell-mcp"])
def test_a_second_start_lists_its_tools_before_the_sdk_has_loaded(daemon, start, server):
    arguments = ["mcp"] if server == "mcp" else [server, "--sandbox", daemon.open().key]
    with start(*arguments) as first:
        listed = first.open()
    with start(*arguments, program=("-c", WITHOUT_SDK)) as stalled:
        assert stalled.open() == listed
    with start(*arguments) as third:
        assert third.open() == listed
        # The server's own answers to the opening must not reach the client as well.
        assert third.tools("again") == listed


def test_an_outdated_list_is_taken_back(daemon, start, key):
    with start("mcp", KEYVM_WORKSPACE_KEY=key) as first:
        assert "terminal_open" in first.open()
    daemon.open(key, mode="file_first")
    with start("mcp", KEYVM_WORKSPACE_KEY=key) as second:
        second.open()
        assert second.next()["method"] == "notifications/tools/list_changed"
        assert "terminal_open" not in second.tools("again")
    with start("mcp", KEYVM_WORKSPACE_KEY=key) as third:
        assert "terminal_open" not in third.open()


def test_other_settings_and_a_damaged_recording_get_the_servers_own_answer(start, tmp_path):
    with start("mcp") as first:
        listed = first.open()
    with start("mcp", KEYVM_MCP_TOOLS="all") as other:
        assert other.open().keys() > listed.keys()
    for recording in (tmp_path / "mcp").iterdir():
        recording.write_text(recording.read_text()[:50])
    with start("mcp") as again:
        assert again.open() == listed
