import json
import re

import httpx
import pytest
from harness import refusal


def test_only_three_routes_answer_without_a_credential(daemon, ws):
    paths = daemon.api.get("/v1/openapi.json").json()["paths"] | {
        "/v1/openapi.json": ["get"],
        "/docs": ["get"],
    }
    token = ws.json("POST", "/tool-tokens")["token"]
    forged = ["", f"Bearer {daemon.api_key[:-1]}x", f"Bearer {token[:-1]}x", f"Basic {daemon.api_key}"]
    answering = set()
    with httpx.Client(base_url=daemon.url, trust_env=False) as stranger:
        for path, methods in paths.items():
            for method, credential in ((method, credential) for method in methods for credential in forged):
                url, headers = re.sub(r"{\w+}", ws.id, path), {"Authorization": credential}
                if stranger.request(method, url, headers=headers, content=b"{").status_code != 401:
                    answering.add(path)
    assert len(paths) > 20
    assert answering == {"/v1/health", "/v1/client-versions", "/v1/template-recipe.schema.json"}
    assert (daemon.home / "api-key").stat().st_mode & 0o777 == 0o600
    assert daemon.api_key not in daemon.log
    assert token not in daemon.log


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
        pytest.param(b"[" * 100_000, 400, id="nested"),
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
