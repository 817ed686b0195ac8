"""One build from end to end. tests/slow/templates has the rest."""

import httpx
import pytest
from resources.templates import recipes

RECIPE = """
base: minimal@1
build:
  files:
    - {from: app, to: /home/user/app, owner: user}
    - {from: app/page, to: /home/user/.config/app/page, owner: user, mode: "0600"}
  steps:
    - {name: make, run: 'echo making $KIND; id -un >made; rm ../.bashrc', user: user, cwd: /home/user/app}
settings:
  env: {KIND: demo}
  inputs:
    TITLE: {kind: text, default: none}
  start:
    - {name: seed, when: create, run: 'echo $TITLE >>app/page'}
  services:
    web: {run: 'exec python3 -m http.server 8000', cwd: /home/user/app, ready: {port: 8000}}
"""


@pytest.mark.contract
@pytest.mark.slow_when_emulated
def test_the_sdk_builds_from_a_file_and_a_workspace_starts_ready(sdk, needs, tmp_path, key, name):
    needs("layers")
    (tmp_path / "app/empty").mkdir(parents=True)
    (tmp_path / "app/page").write_text("hello\n")
    (tmp_path / "app/link").symlink_to("page")
    (tmp_path / "template.yaml").write_text(RECIPE)
    build = sdk.templates.build_from_file(tmp_path / "template.yaml", template_slug=name, wait=True).build
    assert (build["state"], build["target_version"], build["failure"]) == ("published", 1, None)
    assert "making demo" in httpx.get(sdk.templates.builds.log_url(build["id"])["url"], trust_env=False).text

    workspace = sdk.open(key, name, inputs={"TITLE": "a b"})
    assert (workspace.startup["state"], workspace.inputs()) == ("ready", {"TITLE": "a b"})
    script = """curl -s localhost:8000/link; cat app/made
        stat -c '%U %a' .config .config/app/page; ls -d app/empty .bashrc"""
    assert workspace.exec(script).stdout == "hello\na b\nuser\nuser 755\nuser 600\napp/empty\n"

    exported = sdk.templates.versions.recipe(name, 1)["recipe"]
    again = sdk.templates.builds.wait(sdk.templates.builds.create(name, exported, auto_publish=False)["id"])
    assert ({step["state"] for step in again["steps"]}, again["provenance"]) == (
        {"cached"},
        build["provenance"],
    )
    template = sdk.templates.get(name)
    assert (template["open_version"]["version"], len(template["versions"])) == (1, 2)


def test_a_service_that_never_listens_names_its_port(client, key, name):
    service = {"run": "sleep 99", "ready": {"port": 8123, "timeout_seconds": 1}}
    recipes.build(client, name, settings={"services": {"web": service}})
    assert "nothing listened on port 8123" in client.open(key, template=name).view.startup.message
