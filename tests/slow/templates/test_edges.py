"""Through MCP and the command line, with the docs' own examples."""

import re
import subprocess
import sys
from pathlib import Path

from client.support import examples, keyvm
from mcp_servers.workspaces.driver import connect


def test_an_agent_builds_from_its_working_directory_alone(daemon, tmp_path, monkeypatch, key, name):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/note").write_text("hello")
    (tmp_path / "other.json").write_text('{"base": "minimal"}')
    monkeypatch.chdir(tmp_path / "project")

    def recipe(source):
        return {"base": "minimal", "build": {"files": [{"from": source, "to": "/opt/note"}]}}

    with connect(daemon.env) as server:
        assert (
            server.error("template_build", template=name, recipe=recipe("../other.json"))["reason"]
            == "invalid_path"
        )
        for given in ({"file": "../other.json"}, {}, {"recipe": {"Image": "oci:/somewhere"}}):
            assert server.error("template_build", template=name, **given)["code"] == "invalid_arguments"
        failing = {"base": "minimal", "build": {"steps": [{"name": "bad", "run": "echo why; exit 2"}]}}
        error = server.error("template_build", template=name, recipe=failing, wait=True)
        assert (error["code"], error["details"]["output_tail"]) == ("build_failed", "why\n")
        assert server.call("template_get", template=name)["builds"][0]["failure"]["details"]["step"] == "bad"

        server.call("template_build", template=name, recipe=recipe("note"), wait=True)
        assert (
            server.error("workspace_open", workspace_key=key, template=name)["reason"] == "version_not_found"
        )
        exported = server.call("template_get", template=name, version=1)["recipe"]
        server.call("template_build", template=name, recipe=exported, wait=True, publish=True)
        assert (
            server.call("workspace_open", workspace_key=key, template=name)["workspace"]["template"][
                "version"
            ]
            == 2
        )
        assert server.call("read_file", workspace_key=key, path="/opt/note")["content"] == "hello"
        burst = server.call("exec", workspace_key=key, command="echo out | tee file", burst="always")
        assert (burst["stdout"], burst["burst"]["applied"]) == ("out\n", True)


def test_the_example_of_the_docs(new_daemon, tmp_path):
    daemon = new_daemon()
    (tmp_path / "template.yaml").write_text(examples("templates.md", "yaml")[0])
    env = daemon.env | {"PATH": f"{Path(sys.executable).parent}:{daemon.env['PATH']}"}
    (script,) = examples("templates.md", "sh")
    output = subprocess.check_output(
        ["bash", "-ec", script], env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True
    )
    assert re.search(r"Published site@1\n.*Hello, Acme\n", output, re.DOTALL)
    keyvm(daemon, "ws", "save", "acme/site", "copy")
    assert re.search(r"copy +- +1 +organization", keyvm(daemon, "template", "ls").stdout.decode())
    (tmp_path / "again.yaml").write_bytes(keyvm(daemon, "template", "show", "site@1").stdout)
    assert b"(cached)" in keyvm(daemon, "template", "build", "site", tmp_path / "again.yaml").stderr
    keyvm(daemon, "template", "rm", "copy")
    assert re.search(r"images +\d+ +[\d.]+ [MG]B +[\d.]+ MB", keyvm(daemon, "df").stdout.decode())
    assert re.search(r"Freed [\d.]+ MB", keyvm(daemon, "prune").stdout.decode())
