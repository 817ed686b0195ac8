"""The shell server, through the MCP SDK's client."""

import re
from contextlib import contextmanager

from client.support import KEYVM
from harness import wait_until
from mcp_servers.workspaces.driver import connect


class Shell:
    def __init__(self, driver):
        self.driver = driver

    def call(self, name, is_error=False, **arguments):
        result = self.driver.begin(name, **arguments).result()
        assert result.is_error == is_error, result.content[0].text
        return result.content[0].text

    def __call__(self, command, **arguments):
        return self.call("shell", command=command, **arguments)

    def ok(self, command, **arguments):
        output, ending, _ = self(command, **arguments).rpartition("[exit code 0]")
        assert ending, _
        return output.strip()

    def wait_until_ready(self):
        """In the lab, the first start outlasts a call."""

        def is_ready():
            return (
                "sandbox_not_ready" not in self.driver.begin("shell", command="true").result().content[0].text
            )

        wait_until(is_ready, "the sandbox")

    def start(self, command, **arguments):
        return re.search(r"job-\w+", self(command, run_in_background=True, **arguments))[0]

    def read_until(self, job, wanted):
        pieces = []
        wait_until(
            lambda: pieces.append(self.call("shell_output", job_id=job)) or wanted in pieces[-1], wanted
        )
        return "\n".join(pieces)


@contextmanager
def shell_server(env, *flags):
    with connect(env, (*KEYVM, "shell-mcp", *map(str, flags))) as driver:
        yield Shell(driver)
