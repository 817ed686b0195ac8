"""A daemon under fire, a client that behaves as the docs ask, and all that has been promised to it."""

import contextlib
import json
import threading
import uuid

import httpx
from harness import HELD, Result, Workspace, jails_using, wait_until

_ATTEMPTS = 20


def new_name():
    return uuid.uuid4().hex[:12]


class World:
    def __init__(self, daemon):
        self.daemon = daemon
        self.restarting = threading.Lock()
        self.acknowledged = []
        self.workspace = None

    def request(self, method, path, **options):
        """Sent again until it is answered, to a new daemon if need be."""
        headers = HELD | {"Idempotency-Key": new_name()}
        for _ in range(_ATTEMPTS):
            self.revive()
            with contextlib.suppress(httpx.TransportError):
                return self.daemon.api.request(method, path, headers=headers, **options)
        raise AssertionError(f"no answer to {path}")

    def revive(self):
        with self.restarting:
            if not self.daemon.is_alive():
                self.daemon.start()

    def operate(self, method, path, **body):
        """The operation at its end, which for a suspend is when it is durable. None if there was no need."""
        reply = self.request(method, path, json=body or None).json()
        if "error" in reply:
            return {"state": "refused", "error": reply["error"]}
        identity = reply.get("operation_id") or (reply["operation"] or {}).get("id")
        while identity:
            operation = self.request("GET", f"/v1/operations/{identity}").json()["operation"]
            durability = (operation["result"] or {}).get("durability") or {}
            if operation["completed_at"] and durability.get("state") != "pending":
                return operation
        return None

    def open(self, key):
        """Whatever has happened to it. The first call may be the one that finds its machine dead."""
        for _ in range(2):
            workspace = self.daemon.open(
                key, idle_policy="never", caps={"cpu_millis": 1000, "memory_mib": 512}
            )
            if workspace.request("GET", "/processes").is_success:
                return workspace
        raise AssertionError(f"{key} does not open")

    def begin_round(self):
        """Leaves an acknowledged write, and a command that is running as a witness of the memory."""
        self.workspace = workspace = self.workspace or self.open(new_name())
        self.write(name := new_name())
        self.witness = workspace.command(f"echo {name} >>ran; sync ran .; echo ready; exec sleep 9999")
        workspace.json("POST", "/exec", json=self.witness)
        wait_until(lambda: workspace.read_output(self.witness["session_id"])["session"]["stdout_size"], "it")
        self._last_operation = workspace.json("GET", "/operations", params={"limit": 1})["data"][0]["id"]

    def write(self, name):
        self.workspace.write(f"written/{name}", name.encode(), create_parents=True)
        self.acknowledged.append(name)

    def keep_calling(self, stop):
        """Beside an operation. A command is sent again under its id, as after a lost answer."""
        path = self.workspace.path
        while not stop.is_set():
            query = {"path": f"written/{(name := new_name())}"}
            if self.request("PUT", f"{path}/files", params=query, content=name).is_success:
                self.acknowledged.append(name)
            self.request(
                "POST", f"{path}/exec/run", json=self.workspace.command(f"echo {name} >>ran; sync ran")
            )
            stop.wait(0.05)

    def check(self, key, *, may_lose_memory, files=None):
        """It opens, has its files, ran nothing twice, and has its memory or has said that it does not."""
        workspace = self.open(key)
        found = workspace.sh("cd written; grep -r '' .").splitlines()
        assert {f"./{name}:{name}" for name in files or self.acknowledged} <= set(found)
        session = workspace.request("GET", f"/exec/{self.witness['session_id']}").json()
        if session.get("state") != "running":
            assert may_lose_memory, session
            operations = workspace.json("GET", "/operations")["data"]
            results = [one["result"] or {} for one in operations if one["id"] > self._last_operation]
            assert [one for one in results if one.get("memory_restored") is False and one["notice"]], (
                operations
            )
        if workspace.id == self.workspace.id:
            again = Result(workspace.json("POST", "/exec/run", json=self.witness | {"wait_ms": 0}))
            assert again.state == session["state"]
        assert workspace.sh("pkill -KILL -x sleep; test -s ran && sort ran | uniq -d") == ""
        return workspace

    def living(self):
        return self.daemon.api.get("/v1/workspaces", params={"limit": 200}).json()["data"]

    def _leaks(self):
        home, living = self.daemon.home, [Workspace(self.daemon, {"workspace": one}) for one in self.living()]
        checkpoints = [one["id"] for each in living for one in each.json("GET", "/checkpoints")["data"]]
        known = {*checkpoints, *(one.id for one in living)}
        folders = {path.name for kind in ("machines", "checkpoints") for path in home.glob(f"{kind}/*")}
        owned = {process.pid for one in living for process in jails_using(one.folder)}
        strays = {process.pid for process in jails_using(home)} - owned
        return (folders ^ known) | strays | {one.id for one in living if len(one.pids) > 1}

    def check_for_leaks(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self._leaks(), "clean-ups", 20)
        assert not self._leaks()

    def check_log(self, *expected):
        """An operation that loses its machine is logged with the cause. Nothing else may be."""
        for line in self.daemon.log.splitlines():
            if "Traceback" in line:
                assert json.loads(line)["exception"].splitlines()[-1].startswith(expected), line
        (self.daemon.home / "daemon.log").write_text("")
