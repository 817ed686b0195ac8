"""E2B's routes refuse wrong, revoked and other projects' credentials."""

import json
import re

import pytest

from keyvm.server.e2b import filesystem, interpreter, processes, sandboxes, snapshots, templates, transfers

MODULES = (sandboxes, snapshots, templates, transfers, interpreter)
ROUTES = [(*route.methods, route.path) for module in MODULES for route in module.router.routes]
ROUTES += [("POST", path) for module in (processes, filesystem) for path in module.service.endpoints]
BODIES = {"timeout": {"timeout": 0}, "paused-retention": {"pausedRetentionSeconds": 0}}


@pytest.fixture
def made(server, owner):
    server.http.base_url = server.url
    key = owner.new_key()
    created = server.http.post(
        "/v2/sandboxes", headers={"X-API-Key": key.secret}, json={"templateID": "minimal"}
    )
    assert created.status_code == 201, created.text
    return key, created.json()


def statuses(server, name, routes, key, token):
    headers = {"X-API-Key": key, "X-Access-Token": token, "E2b-Sandbox-Id": name}
    return {
        (method, path): server.http.request(
            method,
            re.sub(r"\{.*?\}", name, path),
            headers=headers,
            json=BODIES.get(path.rpartition("/")[2], {}),
        ).status_code
        for method, path in routes
    }


def test_every_route_refuses_them(server, owner, made):
    key, sandbox = made
    name, token = sandbox["sandboxID"], sandbox["envdAccessToken"]
    stranger = server.sign_up().new_key()
    theirs = server.http.post(
        "/sandboxes", headers={"X-API-Key": stranger.secret}, json={"templateID": "minimal"}
    )
    signed = {("PUT", "/templates/uploads/{token}"): 403}
    refused = dict.fromkeys(ROUTES, 401) | signed
    assert len(ROUTES) > 45
    for wrong in ("", "e2b_00", key.secret[:-1], token[:-1], sandbox["trafficAccessToken"]):
        assert statuses(server, name, ROUTES, wrong, wrong) == refused

    of_one = [route for route in ROUTES if "sandboxes/{name}" in route[1]]
    inside = [route for route in ROUTES if not re.search("sandboxes|snapshots|templates", route[1])]
    others = stranger.secret, theirs.json()["envdAccessToken"]
    assert statuses(server, name, of_one, *others) == dict.fromkeys(of_one, 404)
    assert statuses(server, name, inside, *others) == dict.fromkeys(inside, 401)
    listed = server.http.get("/v2/sandboxes", headers={"X-API-Key": stranger.secret}).json()
    assert [one["sandboxID"] for one in listed] == [theirs.json()["sandboxID"]]

    assert server.http.get("/health", headers={"X-Access-Token": token}).status_code == 204
    owner.revoke(key)
    assert statuses(server, name, ROUTES, key.secret, token) == refused


def test_a_keys_permissions_hold_and_its_changes_are_audited(server, owner, made):
    name = made[1]["sandboxID"]
    reader = {"X-API-Key": f"e2b_{owner.new_key('files').secret.encode().hex()}"}
    token = server.http.post(f"/v2/sandboxes/{name}/connect", headers=reader, json={}).json()[
        "envdAccessToken"
    ]
    headers = {"X-Access-Token": token}
    assert server.http.get("/files", params={"path": "/etc/hostname"}, headers=headers).status_code == 200
    assert server.http.post("/execute", json={"code": "1"}, headers=headers).status_code == 403
    assert server.http.post("/process.Process/List", json={}, headers=headers).status_code == 403
    assert f"e2b/{name}" in str(owner.json("GET", f"{owner.path}/audit-events"))


@pytest.mark.single_host
def test_under_a_domain_the_ports_listener_serves_it_and_ports_need_the_token(new_server):
    server = new_server(KEYVM_PORTS_DOMAIN="ports.test").start()
    address = f"http://127.0.0.1:{json.loads((server.home / 'daemon.json').read_text())['ports_port']}"

    def send(method, label, path, headers, **options):
        return server.http.request(
            method, address + path, headers={"Host": f"{label}.ports.test"} | headers, **options
        )

    key = {"X-API-Key": server.api_key}
    public = {"templateID": "minimal", "network": {"allowPublicTraffic": True}}
    assert send("POST", "api", "/v2/sandboxes", key, json=public).status_code == 403
    sandbox = send("POST", "api", "/v2/sandboxes", key, json={"templateID": "minimal"}).json()
    name, token = sandbox["sandboxID"], {"X-Access-Token": sandbox["envdAccessToken"]}
    assert sandbox["domain"] == "ports.test"
    content = b"x" * (3 << 20)
    assert send("POST", f"49983-{name}", "/files?path=a", token, content=content).status_code == 200
    assert send("GET", f"49983-{name}", "/files?path=a", token).content == content
    assert send("GET", "49983-" + "a" * 20, "/files?path=a", token).status_code == 401
    assert send("GET", "api", "/v1/me", {"Authorization": f"Bearer {server.api_key}"}).status_code == 401
    assert (
        send("GET", "api", "/templates/t/files/ab", key).json()["url"].startswith("https://api.ports.test/")
    )
    traffic = {"E2B-Traffic-Access-Token": sandbox["trafficAccessToken"]}
    assert [send("GET", f"8000-{name}", "/", one).status_code for one in ({}, traffic)] == [403, 502]
