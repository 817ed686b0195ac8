"""The MCP SDK's stdio client, driven from ordinary test functions."""

import json
import tempfile
from contextlib import contextmanager
from functools import partial

import mcp
from anyio.from_thread import start_blocking_portal
from client.support import KEYVM
from mcp.client.stdio import stdio_client


class Driver:
    def __init__(self, portal, session, log_file):
        self.portal, self.session, self._log_file = portal, session, log_file

    def begin(self, name, /, progress=None, **arguments):
        """A future, whose cancellation the client passes on."""

        async def on_progress(count, total, message):
            progress.append((count, message))

        callback = None if progress is None else on_progress
        call = partial(self.session.call_tool, name, arguments, progress_callback=callback)
        return self.portal.start_task_soon(call)

    def _fields(self, name, arguments, is_error):
        result = self.begin(name, **arguments).result()
        assert result.is_error == is_error, result.content[0].text
        assert json.loads(result.content[0].text.encode()) == result.structured_content
        self.last_size = len(result.content[0].text.encode())
        return result.structured_content

    def call(self, name, /, **arguments):
        return self._fields(name, arguments, is_error=False)

    def failure(self, name, /, **arguments):
        return self._fields(name, arguments, is_error=True)

    def error(self, name, /, **arguments):
        return self.failure(name, **arguments)["error"]

    def tools(self):
        return {tool.name: tool for tool in self.portal.call(self.session.list_tools).tools}

    def log(self):
        with open(self._log_file.name) as lines:
            return [json.loads(line) for line in lines]


class OnKey:
    """A driver whose calls all name one workspace."""

    def __init__(self, driver, key):
        self.driver, self.key = driver, key
        for name in ("begin", "call", "failure", "error"):
            setattr(self, name, partial(getattr(driver, name), workspace_key=key))

    def run(self, command, **arguments):
        return self.call("exec", command=command, **arguments)

    def is_running(self, pattern):
        return self.run(f"pgrep -fx '{pattern}'")["exit_code"] == 0


@contextmanager
def connect(env, command=(*KEYVM, "mcp"), mode="legacy", cwd=None):
    server = mcp.StdioServerParameters(command=command[0], args=list(command[1:]), env=env, cwd=cwd)
    with tempfile.NamedTemporaryFile("a") as log_file, start_blocking_portal() as portal:
        client = mcp.Client(stdio_client(server, errlog=log_file), mode=mode, cache=None)
        managed = portal.wrap_async_context_manager(client)
        session = managed.__enter__()
        try:
            yield Driver(portal, session, log_file)
        finally:
            # A test's own failure stays out of the client's task groups, which would wrap it.
            managed.__exit__(None, None, None)
