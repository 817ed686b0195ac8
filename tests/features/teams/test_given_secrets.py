"""An agent, or a key that is limited to some secrets, gets no other."""

import pytest
from client.support import refused
from features.teams.people import hosted, succeeded
from harness import refusal
from mcp_servers.workspaces.driver import connect
from resources.templates.recipes import build

from keyvm import Client
from keyvm.models.accounts import PERMISSIONS

NOT_GIVEN = "secret_not_given"


def naming(*names, **more):
    return {"inputs": {name: {"kind": "secret", **more} for name in names}}


@pytest.fixture
def person(owner):
    """The owner's own client, in a project with the secrets PROD and TEST."""
    with Client(api_url=owner.key.url, api_key=owner.key.secret) as client:
        for name in ("PROD", "TEST"):
            client.secrets.set(name, f"{name.lower()}-value")
        yield client


def test_an_agent_has_only_the_secrets_that_a_person_bound(server, owner, person):
    build(person, "deploy", settings=naming("PROD", "LATER", required=False))
    gone = person.open("gone", template="minimal", secrets=["PROD"], mode="file_first")
    gone.delete()
    person.open("given", template="deploy", mode="file_first")
    person.secrets.set("LATER", "later-value")
    with hosted(server, owner.key.secret) as agent:
        for name, arguments in (
            ("template_build", {"template": "a", "recipe": {"base": "minimal", "settings": naming("TEST")}}),
            ("template_build", {"template": "a", "recipe": {"base": "minimal", "settings": naming("UNSET")}}),
            ("template_build", {"template": "a", "recipe": {"base": "deploy"}}),
            ("workspace_open", {"workspace_key": "a", "template": " Deploy@1"}),
            ("workspace_open", {"workspace_key": "a", "like": gone.id}),
        ):
            assert agent.error(name, **arguments)["reason"] == NOT_GIVEN, arguments
        agent.call("workspace_open", workspace_key="given")
        assert (
            agent.call("exec", workspace_key="given", command="echo $PROD/$TEST/$LATER")["stdout"]
            == "prod-value//\n"
        )

    elsewhere = owner.json("POST", f"{owner.path}/projects", json={"name": "b"})["id"]
    with hosted(server, owner.new_key("exec", project=elsewhere).secret) as agent:
        error = agent.error("template_build", template="deploy", recipe={"base": "minimal"})
        assert error["reason"] == "not_your_template"


@pytest.mark.heavy
def test_the_template_that_a_server_is_set_up_with_gives_its_secrets(owner, person):
    build(person, "app", settings=naming("TEST"))
    with connect(owner.key.env | {"KEYVM_TEMPLATE": "app"}) as agent:
        assert agent.call("exec", workspace_key="a", command="echo $TEST")["stdout"] == "test-value\n"
        recipe = {"base": "minimal", "settings": naming("TEST", "PROD")}
        assert agent.error("template_build", template="app", recipe=recipe)["details"]["names"] == ["PROD"]


def test_a_key_with_a_list_of_secrets_gets_those_alone(server, owner, person):
    key = owner.new_key(*PERMISSIONS, secrets=["TEST"])
    prod = person.open("prod", template="minimal", secrets=["PROD"], mode="file_first")
    with hosted(server, key.secret) as agent:
        recipe = {"base": "minimal", "settings": naming("TEST")}
        agent.call("template_build", template="own", recipe=recipe, publish=True, wait=True)
        own = agent.call("workspace_open", workspace_key="own", template="own")["workspace"]["id"]
        assert agent.call("exec", workspace_key="own", command="echo $TEST")["stdout"] == "test-value\n"
        assert agent.error("exec", workspace_key="prod", command="echo $PROD")["reason"] == NOT_GIVEN

    tree = f"/v1/workspaces/{key.open(mode='file_first').id}"
    own, extra = f"/v1/workspaces/{own}", {"argv": ["env"], "secret_refs": ["PROD"]}
    test = next(one.id for one in person.secrets.list() if one.name == "TEST")
    for method, path, body in (
        ("POST", "/v1/workspaces/open", {"key": "a", "template": "minimal", "secrets": ["PROD"]}),
        ("POST", "/v1/workspaces/open", {"key": "own", "secrets": ["PROD"]}),
        ("POST", "/v1/workspaces/open", {"key": "a", "like": prod.id}),
        ("PUT", f"{own}/secrets", {"names": ["PROD"]}),
        *(("POST", f"{own}/{way}", extra | {"session_id": "a"}) for way in ("exec", "exec/run", "pty")),
        ("POST", f"{tree}/exec", extra | {"execution_id": "a" * 8}),
        ("POST", f"{own}/save-as-template", {"template_slug": "b", "settings": naming("PROD")}),
        ("PATCH", f"/v1/secrets/{test}", {"allowed_hosts": None}),
    ):
        assert refusal(key.api.request(method, path, json=body))[2] == NOT_GIVEN, path
    assert succeeded(key.api.get("/v1/me"))["api_key"]["secrets"] == ["TEST"]
    with Client(api_url=key.url, api_key=key.secret) as client, refused(NOT_GIVEN):
        client.secrets.set("TEST", "another")
