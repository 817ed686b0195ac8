"""A request that is too large, too wide or too deep is refused on every route before it is parsed."""

import contextlib
import json
import re
import socket
from pathlib import Path

import httpx
import psutil
import pytest
from client.support import refused
from harness import refusal
from hypothesis import given
from hypothesis import strategies as st
from terminals import Terminal

from keyvm.server.api import limits

JSON = {"Content-Type": "application/json"}
WIDE = json.dumps({f"f{number}": 0 for number in range(400_000)})
HOSTILE = {
    "too_many_fields": json.dumps({f"f{number}": 0 for number in range(limits.MAX_FIELDS + 1)}),
    "too_many_values": json.dumps({"argv": [0] * limits.MAX_VALUES}),
    "nested_too_deeply": "[" * 65 + "]" * 65,
}


def peak_memory(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


@pytest.mark.single_host
def test_400000_unknown_fields_are_refused_without_the_memory_to_parse_them(daemon):
    with open(f"/proc/{daemon.pid}/clear_refs", "w") as reset_peak:
        reset_peak.write("5")
    before = psutil.Process(daemon.pid).memory_info().rss
    for content in (WIDE, WIDE[:3_000_000].encode("utf-16")):
        response = daemon.api.post("/v1/workspaces/open", content=content, headers=JSON)
        assert refusal(response) == (413, "payload_too_large", "too_many_fields")
    assert peak_memory(daemon) - before < 100 << 20


def test_every_route_that_takes_json_has_the_limits(daemon):
    described = daemon.api.get("/v1/openapi.json").json()["paths"]
    routes = [
        (method, re.sub(r"{.*?}", "files", path), operation.get("security") == [])
        for path, operations in described.items()
        for method, operation in operations.items()
        if "application/json" in operation.get("requestBody", {}).get("content", {})
    ]
    assert len(routes) > 50
    # A port named "files" once passed for an upload, which may have any size.
    for method, path, is_public in (
        *routes,
        ("post", "/mcp", False),
        ("put", "/v1/workspaces/a/ports/files", False),
    ):
        for reason, content in HOSTILE.items():
            expected = "body_too_large" if is_public and len(content) > 16 << 10 else reason
            response = daemon.api.request(method, path, content=content, headers=JSON)
            assert refusal(response) == (413, "payload_too_large", expected), path


def test_a_body_of_unknown_length_is_cut_off_at_the_limit(daemon):
    chunks = (b" " * (1 << 20) for _ in range(9))
    assert (
        refusal(daemon.api.post("/v1/workspaces/open", content=chunks, headers=JSON))[2] == "body_too_large"
    )


def test_the_largest_sensible_requests_pass(ws):
    many = {"argv": ["true", *["a"] * 65_535], "env": {f"V{number}": "" for number in range(4096)}}
    assert ws.json("POST", "/exec/run", json=ws.command("") | many)["session"]["exit_code"] == 0
    text = '{"a": [[[[1, 2, "\\\\"]]]],' * 200_000
    assert ws.json("POST", "/files/patch", json={"path": "big.json", "content": text})[
        "bytes_written"
    ] == len(text)


def test_a_terminal_takes_no_such_message_either(ws):
    with Terminal(ws, argv=["sleep", "999"]).attach() as attached:
        attached.send('{"type": "input", ' + HOSTILE["too_many_fields"][1:])
        assert json.loads(attached.recv(30))["error"]["error"]["details"]["reason"] == "too_many_fields"


def test_a_large_head_is_refused_and_an_endless_one_is_cut(daemon):
    assert daemon.api.get("/v1/health", headers={"X-Large": "a" * 60_000}).is_success
    for large in ({"headers": {"X-Large": "a" * 70_000}}, {"headers": [(f"X-{n}", "") for n in range(8000)]}):
        assert refusal(daemon.api.get("/v1/health", **large)) == (431, "payload_too_large", "head_too_large")

    url = httpx.URL(daemon.url)
    chunked = b"POST /v1/auth/login HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    for start in (b"GET /", b"GET / HTTP/1.1\r\nX-Endless: ", chunked + b"0\r\nX-Trailer: "):
        sent = 0
        with (
            socket.create_connection((url.host, url.port), 30) as stranger,
            contextlib.suppress(ConnectionError),
        ):
            stranger.sendall(start)
            while sent < 64 << 20:
                sent += stranger.send(b"a" * 65_536)
        assert sent < 64 << 20, start


_TEXT = st.text('\\"[]{}:,a\u5b22')
_DOCUMENTS = st.recursive(_TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner))


def depth_of(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth_of, inner), default=0) if isinstance(inner, list) else 0


@given(_DOCUMENTS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_brackets_and_quotes_inside_strings_neither_count_nor_hide_any(value, encoding):
    def nested(depth):
        around = depth - depth_of(value)
        return ("[" * around + json.dumps(value, ensure_ascii=False) + "]" * around).encode(encoding)

    limits.require_modest_json(nested(limits.MAX_DEPTH))
    with refused("nested_too_deeply"):
        limits.require_modest_json(nested(limits.MAX_DEPTH + 1))
