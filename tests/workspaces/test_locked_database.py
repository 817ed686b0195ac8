"""A request that the database refuses has changed nothing, in memory or later."""

import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import HELD, Counter, refusal

pytestmark = pytest.mark.single_host


@contextlib.contextmanager
def locked(daemon):
    with contextlib.closing(sqlite3.connect(daemon.home / "keyvm.db", isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        yield


def test_refused_requests_change_nothing_and_reads_go_on(daemon, key, name):
    api = daemon.api
    workspace = daemon.open(idle_policy="never", egress={"mode": "none"}, labels={"kept": "yes"})
    counter = Counter(workspace)
    workspace.result("/snapshot", label="kept")
    project = f"/v1/projects/{workspace.view()['project_id']}"
    secret = api.post(f"{project}/secrets", json={"name": name.upper(), "value": "hush"}).json()
    workspace.json("PUT", "/secrets", json={"names": [name.upper()]})
    reopen = {"key": workspace.key, "labels": {}, "egress": {"mode": "internet"}, "caps": {"memory_mib": 512}}
    requests = [
        ("PUT", f"{workspace.path}/egress", {"mode": "internet"}),
        ("PUT", f"{workspace.path}/labels", {"labels": {"kept": "no"}}),
        ("PUT", f"{workspace.path}/retention", {"delete_after_idle_days": 1}),
        ("PUT", f"{workspace.path}/idle-policy", {"idle_policy": "fixed:60"}),
        ("PUT", f"{workspace.path}/secrets", {"names": []}),
        ("DELETE", f"/v1/secrets/{secret['id']}", None),
        ("PUT", f"{project}/retention", {"delete_after_idle_days": 1}),
        ("POST", f"{workspace.path}/keepalive", {"seconds": 600}),
        ("POST", f"{workspace.path}/suspend-when-idle", {"after_seconds": 0}),
        ("POST", f"{workspace.path}/suspend", None),
        ("POST", f"{workspace.path}/reset", {"confirm_destructive": True}),
        ("POST", f"{workspace.path}/fork", {"key": f"{key}/fork"}),
        ("POST", f"{workspace.path}/fork-many", {"keys": [f"{key}/one", f"{key}/two"]}),
        ("PATCH", f"{workspace.path}/caps", {"memory_mib": 512}),
        ("DELETE", f"{workspace.path}/checkpoints?checkpoint=kept", None),
        ("DELETE", workspace.path, None),
        ("POST", "/v1/workspaces/open", reopen),
        ("POST", "/v1/workspaces/open", {"key": f"{key}/new", "template": "minimal"}),
    ]

    def everything():
        parts = [workspace.json("GET", path) for path in ("", "/secrets", "/checkpoints", "/operations")]
        idle = workspace.json("GET", "/idle")
        listed = api.get("/v1/workspaces", params={"key_prefix": key}).json()
        return parts, idle["keepalive_until"], listed, api.get(f"{project}/retention").json()

    def send(method, path, body):
        return refusal(api.request(method, path, json=body, headers=HELD))

    before = everything()
    with locked(daemon), ThreadPoolExecutor(len(requests)) as pool:
        answers = [pool.submit(send, *request) for request in requests]
        assert (everything(), counter.next()) == (before, 1)
        refused = {request[:2]: answer.result() for request, answer in zip(requests, answers, strict=True)}
        assert refused == dict.fromkeys(refused, (503, "dependency_unavailable", "store_unavailable"))
        assert everything() == before

    # This write would carry along whatever the refused ones had left in memory.
    workspace.json("PUT", "/labels", json={"labels": {"kept": "yes"}})
    after = everything()
    after[0][0]["updated_at"] = before[0][0]["updated_at"]
    assert (after, counter.next()) == (before, 2)
    assert workspace.result("/rollback", checkpoint="kept")["memory_restored"]
    api.delete(f"/v1/secrets/{secret['id']}").raise_for_status()
