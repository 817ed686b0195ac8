"""Calls and transitions in any order, against a model of what was acknowledged."""

import uuid
from concurrent.futures import ThreadPoolExecutor

from harness import HELD, Counter
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st


def until_done(workspace, method, suffix, **options):
    """What a client does: resume on a refusal and send the same request again."""
    while not (response := workspace.request(method, suffix, **options)).is_success:
        error = response.json()["error"]
        assert error["code"] == "workspace_not_running" or error["retryable"], error
        workspace.resume()


def act(workspace, step, mark):
    if step == "command":
        until_done(workspace, "POST", "/exec/run", json=workspace.command(f"sleep .2; echo {mark} >>log"))
    elif step == "append":
        params, headers = {"path": "log", "append": True}, {"Idempotency-Key": mark}
        until_done(workspace, "PUT", "/files", params=params, content=f"{mark}\n", headers=headers)
    elif step == "read":
        until_done(workspace, "GET", "/files", params={"path": "log"})
    elif step == "fork":
        copy = workspace.fork()
        lines = copy.sh("cat log").split()
        assert len(lines) == len(set(lines))
        workspace.daemon.finish(copy.request("DELETE", headers=HELD))
    else:
        getattr(workspace, step)()


def test_every_call_runs_exactly_once_during_any_transition(new_daemon):
    workspace = new_daemon(KEYVM_FREEZE_AFTER_SECONDS=0.02, KEYVM_HIBERNATE_AFTER_SECONDS=0.1).open()
    workspace.write("log", b"")
    counter, acknowledged, asked = Counter(workspace), [], []
    steps = st.sampled_from(["command", "suspend", "append", "fork", "resume", "read"])

    @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.lists(steps, min_size=4, max_size=8))
    def check(plan):
        marks = [uuid.uuid4().hex for _ in plan]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(act, [workspace] * len(plan), plan, marks))
        acknowledged.extend(
            mark for mark, step in zip(marks, plan, strict=True) if step in ("command", "append")
        )
        workspace.resume()
        assert sorted(workspace.sh("cat log").split()) == sorted(acknowledged)
        asked.append(counter.next())
        assert asked[-1] == len(asked)

    check()
