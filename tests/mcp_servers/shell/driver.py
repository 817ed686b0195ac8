"""The shell server, through the MCP SDK's client."""

import json
import re
import subprocess
from contextlib import contextmanager

from client.support import KEYVM
from harness import wait_until
from mcp_servers.workspaces.driver import connect

from keyvm.common.home import cache_folder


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
        while wanted not in "".join(pieces):
            assert not pieces or ": running" in pieces[-1], pieces
            pieces.append(self.call("shell_output", job_id=job, wait_for="output", timeout_ms=120_000))
            assert wanted in pieces[-1] or "no new output" not in pieces[-1] or "http" in pieces[-1], pieces
        return "\n".join(pieces)


@contextmanager
def shell_server(env, *flags):
    """A new sandbox gets the smallest template, which is the only one that the quick tests build."""
    template = [] if "--image" in flags else ["--template", "minimal"]
    with connect(env, (*KEYVM, "shell-mcp", *map(str, flags), *template)) as driver:
        yield Shell(driver)


class User:
    """Somebody with a home folder of their own, and with keyvm on their PATH."""

    def __init__(self, env, home, name="Ada Example"):
        self.home = home
        (home / "bin").mkdir(parents=True)
        (home / "bin/keyvm").write_text(f'#!/bin/sh\nexec {" ".join(KEYVM)} "$@"')
        (home / "bin/keyvm").chmod(0o755)
        self.env = env | {
            "HOME": str(home),
            "PATH": f"{home}/bin:{env['PATH']}",
            "KEYVM_CACHE": str(cache_folder()),
        }
        self.sh(
            home, f"git config --global user.name '{name}'; git config --global user.email me@example.test"
        )

    def run(self, folder, *command, status=0):
        done = subprocess.run(
            list(map(str, command)), cwd=folder, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def sh(self, folder, script):
        return self.run(folder, "bash", "-ec", script).stdout.strip()

    def init(self, project, *flags, client="claude-code", status=0):
        return self.run(project, "keyvm", "init", client, *flags, status=status)

    @contextmanager
    def agent(self, project, cwd=None):
        """Starts the server as a client would: from the project's file, and without keyvm's variables."""
        entry = json.loads((project / ".mcp.json").read_text())["mcpServers"]["keyvm-shell"]
        env = {name: self.env[name] for name in ("HOME", "PATH")} | entry.get("env", {})
        if not list(self.home.glob(".config/keyvm/projects/*")):
            # This user has not run `keyvm init`, which would have noted where the test's daemon is.
            env |= {name: self.env[name] for name in ("KEYVM_HOME", "KEYVM_CACHE")}
        with connect(env, [entry["command"], *entry["args"]], cwd=cwd or project) as driver:
            yield Shell(driver)
