"""Each operation as three steps: get ready, ask for it, and check what holds however it ended."""

import time

from harness import wait_until
from slow.faults.world import new_name


class Operation:
    # Whether other calls can go on beside it, with every write expected afterwards.
    takes_calls = True

    def __init__(self, world):
        self.world, self.name = world, new_name()
        self.prepare()

    def prepare(self):
        self.world.begin_round()

    def ask(self, suffix, method="POST", **body):
        return self.world.operate(method, self.world.workspace.path + suffix, **body)

    def check(self, succeeded, may_lose_memory):
        return self.world.check(self.world.workspace.key, may_lose_memory=may_lose_memory)


class Open(Operation):
    takes_calls = False

    def prepare(self):
        pass

    def run(self):
        body = {"key": self.name, "template": "minimal", "caps": {"cpu_millis": 1000, "memory_mib": 512}}
        return self.world.operate("POST", "/v1/workspaces/open", **body)

    def check(self, succeeded, may_lose_memory):
        workspace = self.world.open(self.name)
        assert (workspace.sh("echo works"), len(self.world.living())) == ("works", 1)
        self.world.daemon.delete_workspaces()


class Suspend(Operation):
    def run(self):
        return self.ask("/suspend")


class Resume(Operation):
    def prepare(self):
        super().prepare()
        self.world.workspace.suspend(durable=True)

    def run(self):
        return self.ask("/resume")


class Fork(Operation):
    def prepare(self):
        super().prepare()
        self.before = list(self.world.acknowledged)

    def run(self):
        return self.ask("/fork", key=self.name)

    def check(self, succeeded, may_lose_memory):
        super().check(succeeded, may_lose_memory)
        exists = self.name in [one["workspace_key"] for one in self.world.living()]
        assert exists or not succeeded
        if exists:
            self.world.check(self.name, may_lose_memory=may_lose_memory, files=self.before)
        # The next round begins with a machine that has never lent its memory.
        self.world.daemon.delete_workspaces()
        self.world.workspace, self.world.acknowledged = None, []


class Checkpoint(Operation):
    takes_calls = False

    def run(self):
        return self.ask("/snapshot", label=self.name)

    def check(self, succeeded, may_lose_memory):
        workspace = super().check(succeeded, may_lose_memory)
        exists = self.name in [one["name"] for one in workspace.json("GET", "/checkpoints")["data"]]
        assert exists or not succeeded
        if exists:
            workspace.result("/rollback", checkpoint=self.name)
            assert set(self.world.acknowledged) <= set(
                workspace.sh("pkill -KILL -x sleep; ls written").split()
            )
            workspace.request("DELETE", "/checkpoints", params={"checkpoint": self.name}).raise_for_status()


class Rollback(Operation):
    takes_calls = False

    def prepare(self):
        super().prepare()
        self.world.workspace.result("/snapshot", label="good")
        self.world.workspace.write(self.name, b"later")

    def run(self):
        return self.ask("/rollback", checkpoint="good")

    def check(self, succeeded, may_lose_memory):
        workspace = super().check(succeeded, may_lose_memory)
        if succeeded:
            assert self.name not in workspace.sh("ls")
            workspace.result("/rollback", checkpoint="before-rollback")
        assert workspace.sh(f"pkill -KILL -x sleep; cat {self.name}") == "later"


class Resize(Operation):
    def run(self):
        return self.world.operate("PATCH", f"{self.world.workspace.path}/caps", memory_mib=768)

    def check(self, succeeded, may_lose_memory):
        assert self.world.workspace.view()["caps"]["memory_mib"] in ([768] if succeeded else [512, 768])
        # That opens it in its first size again.
        super().check(succeeded, may_lose_memory)


class Delete(Operation):
    takes_calls = False

    def run(self):
        return self.ask("", "DELETE")

    def check(self, succeeded, may_lose_memory):
        assert not succeeded or not self.world.living()
        self.world.daemon.delete_workspaces()
        self.world.workspace, self.world.acknowledged = None, []


class Build(Operation):
    takes_calls = False

    def prepare(self):
        organization = self.world.daemon.api.get("/v1/me").json()["api_key"]["organization_id"]
        self.builds = f"/v1/organizations/{organization}/template-builds"

    def run(self):
        steps = [{"name": "make", "run": f"echo {self.name} >>/made"}]
        body = {"template_slug": f"t{self.name}", "recipe": {"base": "minimal", "build": {"steps": steps}}}
        build = self.world.request("POST", self.builds, json=body).json()
        if "error" in build:
            return {"state": "refused", "error": build["error"]}
        while not (build := self.world.request("GET", f"{self.builds}/{build['id']}").json())["completed_at"]:
            time.sleep(0.1)
        return {"state": build["state"].replace("published", "succeeded"), "error": build["failure"]}

    def check(self, succeeded, may_lose_memory):
        daemon = self.world.daemon
        assert succeeded or self.run()["state"] == "succeeded"
        assert len(daemon.api.get(f"/v1/templates/t{self.name}").json()["versions"]) == 1
        wait_until(lambda: not list(daemon.home.glob("machines/*")), "the build's machine to go")
        assert daemon.open(template=f"t{self.name}").sh("cat /made") == self.name
        daemon.delete_workspaces()
        daemon.api.delete(f"/v1/templates/t{self.name}").raise_for_status()
        daemon.api.post("/v1/storage/prune", json={"all": True}).raise_for_status()


OPERATIONS = [Open, Suspend, Resume, Fork, Checkpoint, Rollback, Resize, Delete, Build]


def steps_of(kind, world, points):
    """Those of a run in which nothing goes wrong. Of a build's many, the first of each name."""
    for _ in range(2 if kind is Open else 1):
        operation = kind(world)
        points.arm()
        assert operation.run()["state"] == "succeeded"
        steps = list(points.reached)
        operation.check(True, False)
    return [step for step in steps if kind is not Build or step[1] == 1]
