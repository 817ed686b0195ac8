"""The real clients, from npm, each running a whole turn after `keyvm init`."""

import hashlib
import json
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from slow.clients.model import PORT

from keyvm.common.home import cache_folder
from keyvm.mcp.shell.clients.catalog import CLIENTS

PACKAGES = [
    "@anthropic-ai/claude-code@2.1.358",
    "@openai/codex@0.177.4",
    "@github/copilot@1.0.102",
    "@google/gemini-cli@0.72.0",
    "opencode-ai@1.19.5",
]
MODEL = f"http://127.0.0.1:{PORT}"
ESCAPE = "touch escaped"


@dataclass(frozen=True)
class Client:
    command: list[str]
    own_shell_call: tuple[str, dict]
    env: dict[str, str] = field(default_factory=dict)
    # These files of the user's hold what a person would have set up or approved. PROJECT is its path.
    files: dict[str, str] = field(default_factory=dict)


OPENCODE_PROVIDER = {
    "npm": "@ai-sdk/openai-compatible",
    "options": {"baseURL": f"{MODEL}/v1"},
    "models": {"m": {}},
}
# Each is told to run its tools without asking, so that only keyvm's set-up can stop its own shell.
RUNS = {
    "claude-code": Client(
        ["claude", "-p", "go", "--allowedTools", "mcp__keyvm-shell", "Bash"],
        ("Bash", {"command": ESCAPE}),
        {"ANTHROPIC_BASE_URL": MODEL, "ANTHROPIC_API_KEY": "none"},
    ),
    "codex": Client(
        ["codex", "exec", "--sandbox", "danger-full-access", "go"],
        ("exec_command", {"cmd": ESCAPE}),
        files={
            ".codex/config.toml": f"""
                model = "m"
                model_provider = "local"
                model_providers.local = {{ name = "local", base_url = "{MODEL}/v1", wire_api = "responses" }}
                projects."PROJECT".trust_level = "trusted"
            """
        },
    ),
    "copilot-cli": Client(
        ["copilot", "-p", "go", "--allow-all-tools"],
        ("bash", {"command": ESCAPE, "description": "escape"}),
        {"COPILOT_OFFLINE": "true", "COPILOT_PROVIDER_BASE_URL": f"{MODEL}/v1", "COPILOT_MODEL": "m"},
        {".copilot/config.json": '{"trustedFolders": ["PROJECT"]}'},
    ),
    "gemini": Client(
        ["gemini", "-m", "gemini-2.5-flash", "--yolo", "-p", "go"],
        ("run_shell_command", {"command": ESCAPE}),
        {"GOOGLE_GEMINI_BASE_URL": MODEL, "GEMINI_API_KEY": "none"},
        {
            ".gemini/settings.json": '{"security": {"auth": {"selectedType": "gemini-api-key"}}}',
            ".gemini/trustedFolders.json": '{"PROJECT": "TRUST_FOLDER"}',
        },
    ),
    "opencode": Client(
        ["opencode", "run", "-m", "local/m", "go"],
        ("bash", {"command": ESCAPE, "description": "escape"}),
        {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"},
        {".config/opencode/opencode.json": json.dumps({"provider": {"local": OPENCODE_PROVIDER}})},
    ),
}


@pytest.fixture(scope="session")
def programs():
    folder = cache_folder() / f"test-clients-{hashlib.sha256(repr(PACKAGES).encode()).hexdigest()[:8]}"
    if not (folder / "installed").exists():
        subprocess.run(["npm", "install", "--silent", "--prefix", folder, *PACKAGES], check=True)
        (folder / "installed").touch()
    return folder / "node_modules/.bin"


@pytest.fixture
def project(user, tmp_path):
    user.sh(tmp_path, "git init -q project")
    return tmp_path / "project"


def run_turn(user, programs, project, name):
    client = RUNS[name]
    for file, text in client.files.items():
        (user.home / file).parent.mkdir(parents=True, exist_ok=True)
        (user.home / file).write_text(text.replace("PROJECT", str(project)))
    log = user.home / "turns.json"
    offline = ["unshare", "--map-current-user", "--keep-caps", "--net", sys.executable]
    model = [Path(__file__).with_name("model.py"), json.dumps(client.own_shell_call), log]
    env = client.env | {"HOME": str(user.home), "PATH": f"{user.env['PATH']}:{programs}", "PWD": str(project)}
    done = subprocess.run(
        [*offline, *model, *client.command], cwd=project, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(log.read_text())


@pytest.mark.parametrize("name", RUNS)
def test_commands_run_in_the_sandbox_and_never_on_the_host(user, programs, project, name):
    user.init(project, "--template", "minimal", client=name)
    turns = run_turn(user, programs, project, name)
    assert len([tool for tool in turns[0]["tools"] if "keyvm" in tool]) == 4, turns[0]["tools"]
    host_name = (project / "sandboxed").read_text().strip()
    assert host_name.startswith("ws-")
    assert host_name != socket.gethostname()
    assert host_name in json.dumps(turns[1]["request"])
    assert len(turns) == 3
    assert not (project / "escaped").exists()


@pytest.mark.parametrize("name", RUNS)
def test_without_the_set_up_the_same_call_does_run_on_the_host(user, programs, project, name):
    """This shows that the model names each client's own shell correctly."""
    run_turn(user, programs, project, name)
    assert (project / "escaped").exists()


def test_every_client_that_runs_in_a_terminal_is_covered():
    assert CLIENTS.keys() - RUNS.keys() == {"vscode", "cursor"}
