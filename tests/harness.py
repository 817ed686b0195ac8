"""Real daemons for tests, and a thin way to talk to a workspace over /v1."""

import base64
import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import psutil

from keyvm.common.faults import PATIENCE

HELD = {"Prefer": "wait=20"}
_DEFAULT_SIZE = {"caps": json.loads(caps)} if (caps := os.environ.get("KEYVM_TEST_CAPS")) else {}


def wait_until(condition, what, seconds=120):
    """For changes that nothing announces, such as parking."""
    deadline, used = time.monotonic() + seconds * PATIENCE, time.thread_time()
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        # On the lab's one processor, constant asking would take half of it from what is awaited.
        time.sleep(min(max(0.05, (time.thread_time() - used) * 8), 0.5))
        used = time.thread_time()
    return result


def kill_and_wait(pid, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        descriptor = os.pidfd_open(pid)
        signal.pidfd_send_signal(descriptor, number)
        ended = select.select([descriptor], [], [], 180)[0]
        os.close(descriptor)
        assert ended, f"process {pid} did not end"


def jails_using(path):
    """Every jail that has something under `path` mounted, with the processes inside it."""
    found = []
    for process in psutil.process_iter(["name", "cmdline"]):
        arguments = process.info["cmdline"] or []
        if process.info["name"] == "bwrap" and any(part.startswith(str(path)) for part in arguments):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [*process.children(recursive=True), process]
    return found


def sandboxes_in(home):
    """microsandbox's processes."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(psutil.Error):
            is_sandbox = (process.info["cmdline"] or [])[1:2] == ["machine"]
            if is_sandbox and Path(process.environ().get("MSB_HOME", "")).resolve().is_relative_to(home):
                found.append(process)
    return found


def _is_machine(process):
    """The one process that runs a guest's kernel."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return "".join(process.cmdline()[:1]).startswith(("qemu-system", "runsc-sandbox"))
    return False


class Daemon:
    def __init__(self, home, **env):
        self.home = Path(home)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SHARDFLUX_")}
        for name in ("KEYVM_API_URL", "KEYVM_BASE_URL", "KEYVM_API_KEY", "KEYVM_EGRESS_PERMIT"):
            inherited.pop(name, None)
        # A busy test run can take longer to start an emulated machine than an MCP call waits by default.
        inherited.setdefault("KEYVM_MCP_TOOL_TIMEOUT_MS", "120000")
        # A spare machine would count as a leak.
        inherited.setdefault("KEYVM_WARM_POOL", "0")
        self.env = inherited | {"KEYVM_HOME": str(home)} | {name: str(value) for name, value in env.items()}
        self.launcher, self.command, self.arguments = [], ["serve"], []
        self.kept = set()
        self._children = []
        self._api = None

    def _address(self):
        path = self.home / "daemon.json"
        return json.loads(path.read_text()) if path.exists() else {}

    @property
    def url(self):
        return self._address()["url"]

    @property
    def pid(self):
        return self._address()["pid"]

    @property
    def api_key(self):
        return (self.home / "api-key").read_text().strip()

    @property
    def api(self):
        if not self._api:
            self._api = httpx.Client(timeout=180, trust_env=False)
        self._api.base_url = self.url
        self._api.headers["Authorization"] = f"Bearer {self.api_key}"
        return self._api

    @property
    def log(self):
        return (self.home / "daemon.log").read_text()

    def is_alive(self):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied, KeyError):
            return psutil.Process(self.pid).environ().get("KEYVM_HOME") == str(self.home)
        return False

    def start(self):
        self.home.mkdir(parents=True, exist_ok=True)
        with (self.home / "daemon.log").open("ab") as log:
            child = subprocess.Popen(
                [*self.launcher, sys.executable, "-m", "keyvm", *self.command, *self.arguments],
                env=self.env,
                stdout=log,
                stderr=log,
                stdin=subprocess.DEVNULL,
            )
        self._children.append(child)
        wait_until(
            lambda: child.poll() is not None or self._address().get("pid") == child.pid, "a start", 300
        )
        assert child.poll() is None, self.log
        self.api.get("/v1/health").raise_for_status()
        return self

    def kill(self, number=signal.SIGKILL):
        assert self.is_alive()
        kill_and_wait(self.pid, number)
        for child in self._children:
            child.poll()

    def folder_of(self, workspace_id):
        return self.home / "machines" / workspace_id

    def machine_pids(self, workspace_id):
        jailed = jails_using(self.home / "machines" / workspace_id)
        sandboxes = (one for one in sandboxes_in(self.home) if f"keyvm-{workspace_id}" in one.cmdline())
        return [process.pid for process in (*filter(_is_machine, jailed), *sandboxes)]

    def open(self, key=None, **fields):
        body = {"key": key or f"test/{uuid.uuid4().hex}", "template": "minimal", **_DEFAULT_SIZE, **fields}
        return Workspace(self, self.finish(self.api.post("/v1/workspaces/open", json=body, headers=HELD)))

    def finish(self, response):
        """The reply of a lifecycle request, with its operation followed to success."""
        assert response.is_success, response.text
        reply = response.json()
        while reply["operation"] and reply["operation"]["state"] in ("queued", "capacity_pending", "running"):
            reply |= self.api.get(f"/v1/operations/{reply['operation']['id']}", headers=HELD).json()
        assert not reply["operation"] or reply["operation"]["state"] == "succeeded", reply["operation"]
        return reply

    def delete_own_workspaces(self, keep=()):
        query = {"limit": 200, "lifetime": "any", "purpose": "any"}
        for view in self.api.get("/v1/workspaces", params=query).json()["data"]:
            if view["id"] not in keep:
                self.finish(self.api.delete(f"/v1/workspaces/{view['id']}", headers=HELD))

    def delete_workspaces(self, keep=()):
        self.delete_own_workspaces(keep)
        assert {path.name for path in (self.home / "machines").iterdir()} <= set(keep), "leaked machine files"
        assert keep or not list(self.home.glob("checkpoints/*")), "leaked checkpoints"

    def tear_down(self):
        """Fails on anything that outlives its workspace, and on an error in the log."""
        try:
            if self._address():
                if not self.is_alive():
                    self.start()
                self.delete_workspaces()
        finally:
            if self.is_alive():
                self.kill(signal.SIGTERM)
            leaked = jails_using(self.home) + sandboxes_in(self.home)
            names = [process.info for process in leaked if hasattr(process, "info")]
            for process in leaked:
                kill_and_wait(process.pid)
            if self._api:
                self._api.close()
        assert not leaked, f"leaked processes: {names}"
        assert str(self.home) not in Path("/proc/mounts").read_text(), "leaked mounts"
        if (self.home / "daemon.log").exists():
            assert not [line for line in self.log.splitlines() if "Traceback" in line]
        if self.home.exists():
            # It fails on files that the user could not delete either.
            shutil.rmtree(self.home)


class Result:
    def __init__(self, reply):
        self.__dict__.update(reply["session"])
        self.excerpts = reply
        self.stdout_bytes, self.stderr_bytes = (
            base64.b64decode(reply[name]["head"]) + base64.b64decode(reply[name]["tail"])
            for name in ("stdout", "stderr")
        )
        self.stdout, self.stderr = (
            self.stdout_bytes.decode(errors="replace"),
            self.stderr_bytes.decode(errors="replace"),
        )


class Workspace:
    """Speaks /v1 with the API key, and never resumes by itself."""

    def __init__(self, daemon, reply):
        self.daemon = daemon
        self.reply = reply
        self.id = reply["workspace"]["id"]
        self.key = reply["workspace"]["workspace_key"]
        self.path = f"/v1/workspaces/{self.id}"

    @property
    def folder(self):
        return self.daemon.folder_of(self.id)

    def request(self, method, suffix="", **options):
        return self.daemon.api.request(method, self.path + suffix, **options)

    def json(self, method, suffix="", **options):
        response = self.request(method, suffix, **options)
        # In the lab, a transition can outlast the time that the daemon holds a call.
        while response.status_code == 409 and response.json()["error"]["code"] == "workspace_busy":
            response = self.request(method, suffix, **options)
        assert response.is_success, response.text
        return response.json()

    def view(self):
        return self.json("GET")

    def command(self, text, **fields):
        return {"session_id": uuid.uuid4().hex, "argv": ["bash", "-lc", text], **fields}

    def run(self, text, **fields):
        body = self.command(text, **fields)
        while (result := Result(self.json("POST", "/exec/run", json=body))).state == "running":
            pass
        return result

    def sh(self, text, **fields):
        result = self.run(text, **fields)
        assert result.exit_code == 0, result.__dict__
        return result.stdout.strip()

    def start(self, text, **fields):
        return self.json("POST", "/exec", json=self.command(text, **fields))["session_id"]

    def read_output(self, session_id, **params):
        reply = self.json("GET", f"/exec/{session_id}/read", params=params)
        for name in ("stdout", "stderr"):
            reply[name]["data"] = base64.b64decode(reply[name]["data"])
        return reply

    def write(self, path, content, **params):
        return self.json("PUT", "/files", params={"path": path, **params}, content=content)

    def read(self, path, **params):
        response = self.request("GET", "/files", params={"path": path, **params})
        assert response.is_success, response.text
        return response.content

    def suspend(self, durable=False):
        operation = self.daemon.finish(self.request("POST", "/suspend", headers=HELD))["operation"]
        while durable and operation["result"]["durability"]["state"] == "pending":
            operation = self.daemon.api.get(f"/v1/operations/{operation['id']}", headers=HELD).json()[
                "operation"
            ]
        return operation["result"]

    def resume(self):
        operation = self.daemon.finish(self.request("POST", "/resume", headers=HELD))["operation"]
        return operation and operation["result"]

    def fork(self, **fields):
        body = {"key": f"test/{uuid.uuid4().hex}", **fields}
        return Workspace(
            self.daemon, self.daemon.finish(self.request("POST", "/fork", json=body, headers=HELD))
        )

    def operate(self, suffix, method="POST", **body):
        """The operation, however it ends."""
        reply = self.json(method, suffix, json=body)
        operation = {"id": reply.get("operation_id") or reply["operation"]["id"], "completed_at": None}
        while not operation["completed_at"]:
            operation = self.daemon.api.get(f"/v1/operations/{operation['id']}", headers=HELD).json()[
                "operation"
            ]
        return operation

    def result(self, suffix, method="POST", **body):
        operation = self.operate(suffix, method, **body)
        assert operation["state"] == "succeeded", operation
        return operation["result"]

    def wait_for(self, **expected):
        wait_until(lambda: expected.items() <= self.view().items(), expected)

    @property
    def pids(self):
        return self.daemon.machine_pids(self.id)


def refusal(response):
    """Status, code and reason of an error, which must also name a next step."""
    error = response.json()["error"]
    assert error["message"]
    assert error["details"]["hint"]
    assert error["request_id"] == response.headers["x-request-id"]
    return response.status_code, error["code"], error["details"].get("reason")


class Counter:
    """A process whose state is only in memory. It answers through pipes, in any copy of its workspace."""

    PROGRAM = """
import itertools, random
numbers = itertools.count(1)
while True:
    question = open('/tmp/ask').read().strip()
    with open('/tmp/answer', 'w') as answer:
        print(next(numbers) if question == 'count' else random.random(), file=answer)
"""

    def __init__(self, workspace):
        self.workspace = workspace
        workspace.write("/tmp/counter.py", self.PROGRAM.encode())
        workspace.sh("mkfifo /tmp/ask /tmp/answer; python3 /tmp/counter.py >/dev/null 2>&1 &")

    def _ask(self, workspace, question):
        return (workspace or self.workspace).sh(
            f"echo {question} >/tmp/ask; cat /tmp/answer", timeout_ms=30_000
        )

    def next(self, workspace=None):
        return int(self._ask(workspace, "count"))

    def draw(self, workspace):
        return self._ask(workspace, "draw")
