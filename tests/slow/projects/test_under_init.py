"""A coding agent's day in a Python and Node project that `keyvm init` has set up, with real packages."""

import json
import subprocess

import pytest
from mcp_servers.shell.driver import User

FILES = {
    "pyproject.toml": '[project]\nname = "app"\nversion = "1"\ndependencies = ["pytest"]\n',
    "test_app.py": "def test(): assert 1 + 1 == 2\n",
    "package.json": json.dumps(
        {
            "dependencies": {"husky": "9", "ms": "2"},
            "scripts": {"prepare": "husky", "test": "node -p \"require('ms')('1s')\""},
        }
    ),
    ".husky/pre-commit": "echo checked >>.checks\n",
    ".gitignore": "node_modules\n.venv\n__pycache__\n.checks\n",
    ".vscode/settings.json": "{}\n",
    "Dockerfile": "WORKDIR /workspace\n",
}
ON_THE_HOST = """
git init -qb main; git config user.name Me; git config user.email me@example.test
npm install --silent; python3 -m venv .venv; git add -A; git commit -qm first
git init -qb main --bare ../origin.git; git remote add origin "$(realpath ../origin.git)"
git push -qu origin main; git switch -qc theme; echo '{"a": 1}' >.vscode/settings.json; echo dark >theme
git add -A; git commit -qm theme
git push -q origin theme; git switch -q main; git branch -qD theme; rm .checks
"""
HOSTS_PACKAGES = "find .venv node_modules -printf '%p %s %T@\\n' | sort"
# Each command, with a part of what it must print.
STEPS = [
    ("cat Dockerfile; git status --porcelain", "WORKDIR /workspace\n[exit"),
    ("git switch theme && cat .vscode/settings.json && git status --porcelain", '{"a": 1}\n[exit'),
    ("git switch -c work main && git branch -m feature", ""),
    ("rm -rf node_modules && npm ci && npm test", "1000"),
    ("rm -rf node_modules && npm ci && npm install is-odd && npm test", "1000"),
    ("uv run pytest -q", "1 passed"),
    ("uv venv --clear && uv sync", "pytest"),
    ("rm -rf .venv && python3 -m venv .venv && .venv/bin/pip --version", ".venv"),
    ("printf '#!/bin/sh\\necho ran\\n' >script; chmod +x script", ""),
    ("git stash -u && test ! -e script && git stash pop", "script"),
    ('git add -A && git commit -m "Work in $PWD" && cat .checks', "checked"),
    ("git push -u origin feature && git pull --rebase && git rebase origin/theme && git push -f", ""),
    ("git worktree add side -b side && git -C side status --porcelain && git worktree remove side", ""),
    ("git submodule -q init && git clone -q . copy && git init -q fresh && rm -rf copy fresh", ""),
    ("git -c protocol.file.allow=always submodule add $(git remote get-url origin) lib", ""),
    ("git commit -qm lib && git reset -q --hard && git clean -fd && git gc -q && git fsck", ""),
    ("! git config core.fsmonitor ./script", "the sandbox may not set"),
    ("! echo ./script >>.husky/pre-commit", "programs on the host run or obey it"),
]


@pytest.mark.timeout(3000)
def test_an_agent_installs_tests_commits_and_pushes(new_daemon, tmp_path):
    project = tmp_path / "project"
    for name, text in FILES.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)

    def host(script):
        return subprocess.check_output(["bash", "-ec", script], cwd=project, text=True).strip()

    host(ON_THE_HOST)
    packages = host(HOSTS_PACKAGES)
    user = User(new_daemon().env, tmp_path / "user")
    user.init(project, "--mount", ".", "--mount", "../origin.git", "--network", "registries")
    # The set-up stays uncommitted, as it does until a team decides on it.
    user.sh(project, "printf '.mcp.json\\n.claude\\n' >>.git/info/exclude; keyvm shell-mcp --prepare")
    with user.agent(project) as shell:
        outputs = [shell(command, timeout_ms=600_000) for command, _ in STEPS]
        script = subprocess.run("./script", shell=True, cwd=project, capture_output=True, text=True)
    failures = [
        f"$ {command}\n{output[-1500:]}"
        for (command, wanted), output in zip(STEPS, outputs, strict=True)
        if wanted not in output or "[exit code 0]" not in output
    ]
    assert not failures, "\n".join(failures)
    assert script.stdout == "ran\n", script.stderr
    assert host(HOSTS_PACKAGES) == packages
    assert host("git status --porcelain; git -C ../origin.git log --format=%s feature").splitlines() == [
        f"Work in {project}",
        "theme",
        "first",
    ]
