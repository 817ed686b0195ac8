import json

import pytest
from harness import refusal


def test_a_token_opens_only_its_tools_in_its_workspace(daemon, ws):
    issued = ws.json("POST", "/tool-tokens", json={"tools": ["files"], "agent_label": "reader"})
    token = {"Authorization": f"Bearer {issued['token']}"}
    assert ws.request("GET", "/files/list", params={"path": "/"}, headers=token).is_success
    assert refusal(ws.request("POST", "/exec", json=ws.command("true"), headers=token))[0] == 403
    assert refusal(ws.request("DELETE", headers=token))[0] == 401
    assert refusal(daemon.open().request("GET", "/files/list", params={"path": "/"}, headers=token))[0] == 403
    sessions = {
        session["agent_label"]: session["id"] for session in ws.json("GET", "/agent-sessions")["data"]
    }
    assert sessions["reader"] == issued["agent_session_id"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        *(({"key": key}, 422) for key in ("", "k" * 257, "a\0b", "a\nb", "sf:x", "\ud800", 7)),
        ({"key": "k", "template": "../minimal"}, 404),
        ({"key": "k", "\ud800": 1}, 422),
        ({"key": "k", "secrets": ["A"]}, 422),
        ({"key": "k", "mode": "file_first", "idle_policy": "never"}, 422),
        ({"key": "k", "lifetime": "session", "retention": {"delete_after_idle_days": 1}}, 422),
        ({"key": "k", "caps": {"memory_mib_held": 512}}, 422),
        ({"key": "k", "caps": {"memory_mib": 1 << 20}}, 422),
        ({"key": "k", "project_id": "another"}, 403),
        (b"{", 422),
        (b"\xff", 400),
        pytest.param(b"[" * 100_000, 413, id="nested"),
        pytest.param(b" " * (9 << 20), 413, id="huge"),
    ],
)
def test_a_bad_open_is_refused_and_makes_nothing(daemon, body, status):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = daemon.api.post(
        "/v1/workspaces/open", content=content, headers={"Content-Type": "application/json"}
    )
    assert refusal(response)[0] == status
    assert daemon.api.get("/v1/workspaces", params={"key": "k"}).json()["data"] == []
