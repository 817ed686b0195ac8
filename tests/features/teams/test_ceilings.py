"""The network ceilings of projects and keys, against a server on loopback."""

import pytest
from client.support import refused
from features.teams.asking import set_policy, waiting
from features.teams.people import hosted, succeeded
from harness import refusal
from resources.egress.servers import HOST, Echo, Pages, serving
from resources.templates.recipes import build

from keyvm import Client
from keyvm.models.accounts import PERMISSIONS

pytestmark = pytest.mark.single_host
ABOVE = (403, "forbidden", "above_ceiling")
NARROW = {"mode": "allowlist", "allow": ["*.example.test"]}


@pytest.fixture(scope="module")
def site():
    with serving(Pages) as pages:
        yield pages


@pytest.fixture
def probe(site):
    """A command that says whether it reached the server, which the ceiling NARROW denies."""
    return f"curl -sS {HOST}:{site.port} >/dev/null 2>&1 && echo reached || echo denied"


def set_ceiling(person, policy):
    return person.send("PUT", f"/v1/projects/{person.project}/egress-ceiling", json=policy)


def client_for(key):
    return Client(api_url=key.url, api_key=key.secret)


def require_no_way_up(owner, key, workspace):
    """Every request that names a wider network is refused, and nobody is asked."""
    set_policy(owner, default="autonomous")
    for wider in ({"mode": "internet"}, {"mode": "registries"}, {"mode": "allowlist", "allow": [HOST]}):
        recipe = {"template_slug": "wide", "recipe": {"base": "minimal", "build": {"network": wider}}}
        for method, path, body in (
            ("PUT", f"{workspace.path}/egress", wider),
            ("POST", "/v1/workspaces/open", {"key": workspace.key, "egress": wider}),
            ("POST", "/v1/workspaces/open", {"key": "new", "template": "minimal", "egress": wider}),
            ("POST", "/v1/workspaces/open", {"key": "new", "like": workspace.id, "egress": wider}),
            ("POST", f"{owner.path}/template-builds", recipe),
        ):
            assert refusal(key.api.request(method, path, json=body)) == ABOVE, (path, body)
    asked = {"host": HOST, "reason": "The docs"}
    assert refusal(key.api.post(f"{workspace.path}/egress/requests", json=asked)) == ABOVE
    assert waiting(owner) == []


def reach_of_every_machine(key, workspace, probe):
    """What the probe says in each kind of machine that the key can get."""
    with client_for(key) as client:
        log = bytearray()
        build(client, "probed", probe, log=log)
        instance = key.finish(key.api.post("/v1/templates/probed/versions/1/test-instances", json={}))
        own = client.get(workspace.key)
        others = {
            "new": client.open("new", template="minimal"),
            "like": client.open("like", like=workspace.key),
            "fork": own.fork("fork"),
            "test instance": client.get_by_id(instance["workspace"]["id"]),
        }
        tree = client.open("tree", template="minimal", mode="file_first")
        said = {name: one.commands.run(probe).stdout for name, one in others.items()} | {
            "own": own.commands.run(probe).stdout,
            "burst": own.commands.run(probe, burst="always").stdout,
            "execution": tree.executions.run(probe).stdout.decode(),
            "build": log.decode(),
        }
    return {
        name: "reached" if "reached" in text else "denied" if "denied" in text else text
        for name, text in said.items()
    }


def test_a_projects_ceiling_holds_at_once_for_a_workspace_that_exists(owner, probe):
    workspace = owner.key.open()
    assert workspace.sh(probe) == "reached"
    assert set_ceiling(owner.colleague(), NARROW).status_code == 403
    assert refusal(owner.key.api.put(f"/v1/projects/{owner.project}/egress-ceiling", json=NARROW))[0] == 403
    with serving(Echo) as echo:
        held = workspace.start(f"exec 3</dev/tcp/{HOST}/{echo.port}; head -c1 <&3 >/tmp/up; cat <&3")
        workspace.sh("until [ -s /tmp/up ]; do sleep .02; done")
        assert succeeded(set_ceiling(owner, NARROW))["egress_ceiling"] == NARROW
        assert workspace.read_output(held, wait_ms=20_000)["session"]["state"] != "running"

    assert (workspace.view()["egress"], workspace.json("GET", "/egress")["ceiling"]) == (NARROW, NARROW)
    assert "keyvm projects ceiling" in workspace.run(probe).excerpts["notices"][0]
    require_no_way_up(owner, owner.key, workspace)

    with client_for(owner.key) as client:
        assert client.set_egress_ceiling(owner.token, "internet").egress_ceiling is None
    assert workspace.sh(probe) == "reached"


def test_a_key_works_only_within_its_ceiling(server, owner, probe):
    key, wide = owner.new_key(*PERMISSIONS, egress_ceiling=NARROW), owner.key.open("wide")
    workspace = key.open()
    assert workspace.view()["egress"] == NARROW
    require_no_way_up(owner, key, workspace)
    assert workspace.sh(probe) == "denied"
    workspace.json("PUT", "/egress", json={"mode": "none"})
    asked = {"host": "docs.example.test", "reason": "The docs"}
    assert workspace.json("POST", "/egress/requests", json=asked)["allowed"]

    with hosted(server, key.secret) as agent:
        for name, arguments in (
            ("workspace_open", {"workspace_key": "wide"}),
            ("workspace_open", {"workspace_key": "b", "like": "wide"}),
            ("workspace_open", {"workspace_key": "b", "template": "minimal", "egress": {"mode": "internet"}}),
            ("workspace_fork", {"workspace_key": "wide", "new_key": "b"}),
            ("exec", {"workspace_key": "wide", "command": probe}),
            ("write_file", {"workspace_key": "wide", "path": ".profile", "content": probe}),
        ):
            assert agent.error(name, **arguments)["reason"] == "above_ceiling", name

    token = {"Authorization": f"Bearer {workspace.json('POST', '/tool-tokens')['token']}"}
    succeeded(owner.key.api.put(f"{workspace.path}/egress", json={"mode": "internet"}))
    assert (
        refusal(workspace.request("POST", "/exec/run", json=workspace.command(probe), headers=token)) == ABOVE
    )
    wide.json("PUT", "/egress", json={"mode": "none"})
    assert succeeded(key.api.post(f"{wide.path}/exec/run", json=wide.command("true")))


@pytest.mark.heavy
@pytest.mark.parametrize("whose", ["project", "key", None])
def test_a_ceiling_holds_for_every_kind_of_machine(owner, probe, whose):
    key = owner.new_key(*PERMISSIONS, egress_ceiling=NARROW if whose == "key" else None)
    workspace = key.open()
    if whose == "project":
        succeeded(set_ceiling(owner, NARROW))
    reach = reach_of_every_machine(key, workspace, probe)
    assert reach == dict.fromkeys(reach, "denied" if whose else "reached")


@pytest.mark.heavy
def test_a_limited_key_puts_no_code_into_anothers_template(owner):
    with client_for(owner.key) as wide, client_for(owner.new_key("exec", egress_ceiling=NARROW)) as narrow:
        first = wide.templates.build("shared", {"base": "minimal"}, publish=True)
        with refused("not_your_template"):
            build(narrow, "shared")
        wide.templates.wait(first.id)
        for change in (lambda: build(narrow, "shared"), lambda: narrow.templates.delete("shared")):
            with refused("not_your_template"):
                change()
        assert [build(narrow, "own", base="shared").target_version for _ in "12"] == [1, 2]
