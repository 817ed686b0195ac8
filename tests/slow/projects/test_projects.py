"""A Python and a Node project, installed from the real registries, tested and served."""

import json

import pytest
from mcp_servers.shell.driver import shell_server

PYPROJECT = """
[project]
name = "site-app"
version = "1"
dependencies = ["flask", "pytest"]
[tool.setuptools]
py-modules = ["app"]
"""
APP = """
import flask
app = flask.Flask(__name__)
app.add_url_rule("/", "home", lambda: "from flask")
"""
SERVER = """
require("express")().get("/", (_, reply) => reply.send("from express"))
    .listen(3000, () => console.log("listening"));
"""


@pytest.mark.timeout(3000)
def test_install_test_serve_and_kill(new_daemon, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    package = {
        "dependencies": {"express": "4"},
        "scripts": {"start": "node server.js", "test": "node --test"},
    }
    for name, text in {
        "pyproject.toml": PYPROJECT,
        "app.py": APP,
        "test_app.py": "from app import app\ndef test(): assert 'flask' in app.test_client().get('/').text",
        "package.json": json.dumps(package),
        "server.js": SERVER,
        "app.test.js": "require('node:test')('loads', () => require('node:assert')(require('express')))",
    }.items():
        (project / name).write_text(text)
    flags = ["--sandbox", "dev", "--mount", f"{project}:/workspace", "--network", "registries"]
    with shell_server(new_daemon().env, *flags, "--private", ".venv", "--private", "node_modules") as shell:
        for command in (
            "sudo apt-get install -y --no-install-recommends python3-venv npm",
            "python3 -m venv .venv && .venv/bin/pip install -e .",
            "npm install",
        ):
            shell.ok(command, timeout_ms=600_000)
        assert "1 passed" in shell.ok(".venv/bin/pytest")
        assert "pass 1" in shell.ok("npm test")
        for command, ready, answer in (
            (".venv/bin/flask run --port 3000", "Running on", "from flask"),
            ("npm start", "listening", "from express"),
        ):
            job = shell.start(command)
            shell.read_until(job, ready)
            assert shell.ok("curl -sS localhost:3000") == answer
            assert "has stopped" in shell.call("shell_kill", job_id=job)
    assert (project / "package-lock.json").exists()
    assert list((project / "node_modules").iterdir()) == []
