"""Every route of /v1, with what its schema allows and what it does not, on a real workspace."""

import collections
import contextlib
import json
from unittest import SkipTest

import psutil
import pytest
import schemathesis
from harness import wait_until
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from namespaces import in_namespaces
from schemathesis import GenerationMode

pytestmark = pytest.mark.timeout(3600)
EXAMPLES = 20
# The longest wait that a request may ask for, and some.
ANSWER_SECONDS = 75
GROWTH_MIB = 100
# Each of these makes a machine when it succeeds.
COSTLY = ("/open", "/fork", "/fork-many", "/reset", "/snapshot", "/template-builds", "/save-as-template")


def confine(case, folder):
    """Paths on the host stay in the test's own folder."""
    body = case.body if isinstance(case.body, dict) else {}
    mounts = body["mounts"] if isinstance(body.get("mounts"), list) else []
    places = [(mount, "host_path") for mount in mounts if isinstance(mount, dict)]
    if case.path.endswith(("/export", "/import", "/backup")):
        places.append((body, "path"))
    for holder, name in places:
        if isinstance(holder.get(name), str):
            holder[name] = f"{folder}/{holder[name].replace('..', '')}"


def new_session(api):
    link = api.post("/v1/admin/links").json()["url"]
    return api.post("/v1/auth/links/redeem", json={"token": link.partition("=")[2]}).json()["session_token"]


@in_namespaces
def test_no_request_fails_hangs_or_swells_the_daemon(request, new_daemon, tmp_path):
    daemon = new_daemon(KEYVM_DISK_RESERVE_MIB=0, KEYVM_CAPACITY_WAIT_SECONDS=1, KEYVM_HOST_MEMORY_MIB=8192)
    api, process, folder = daemon.api, psutil.Process(daemon.pid), tmp_path / "files"
    folder.mkdir()
    schema = schemathesis.openapi.from_dict(api.get("/v1/openapi.json").json())
    me, statuses, failures = api.get("/v1/me").json()["api_key"], collections.Counter(), {}
    builds = f"/v1/organizations/{me['organization_id']}/template-builds"
    billing = f"/v1/admin/organizations/{me['organization_id']}/billing"
    before = process.memory_info().rss

    def fuzz(operation):
        api.patch(billing, json={"card_required": None, "trial": None}).raise_for_status()
        workspace, session = daemon.open("fuzzed"), new_session(api)
        known = {"workspace_id": workspace.id, "slug": "minimal", "session_id": workspace.start("true")}
        known |= {name: me[name] for name in ("project_id", "organization_id")}
        known["operation_id"] = workspace.json("GET", "/operations")["data"][0]["id"]
        examples = EXAMPLES // 4 if operation.path.endswith(COSTLY) else EXAMPLES

        for mode in GenerationMode:

            @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
            @given(operation.as_strategy(generation_mode=mode), st.sampled_from([True, True, True, False]))
            def send(case, is_known):
                if is_known:
                    case.path_parameters |= {
                        name: known[name] for name in known if name in case.path_parameters
                    }
                confine(case, folder)
                for token in (daemon.api_key, session):
                    headers = {"Authorization": f"Bearer {token}"}
                    response = case.call(base_url=daemon.url, headers=headers, timeout=ANSWER_SECONDS)
                    # Some routes are a person's alone.
                    if response.status_code not in (401, 403):
                        break
                statuses[response.status_code] += 1
                if response.status_code == 500 or (
                    response.status_code >= 400 and b'"hint"' not in response.content
                ):
                    failures[operation.label] = response.status_code, response.text[:200], repr(case)[:500]

            # Some routes take nothing that could be wrong.
            with contextlib.suppress(Unsatisfiable, SkipTest):
                send()
        for build in api.get(builds, params={"limit": 200}).json()["data"]:
            api.post(f"{builds}/{build['id']}/cancel")
        wait_until(
            lambda: all(one["completed_at"] for one in api.get(builds, params={"limit": 200}).json()["data"]),
            "builds",
        )
        daemon.delete_workspaces(keep=[workspace.id] if workspace.folder.exists() else [])

    for result in schema.get_all_operations():
        if (operation := result.ok()).path != "/v1/daemon/stop":
            fuzz(operation)
            print(operation.label, failures.get(operation.label, ""), flush=True)
    print(sorted(statuses.items()))
    for line in daemon.log.splitlines():
        if "Traceback" in line:
            print(json.loads(line)["exception"][-900:])
    assert not failures, json.dumps(failures, indent=1)
    assert statuses[200] > 500
    assert process.memory_info().rss < before + (GROWTH_MIB << 20)
