"""A repository that the host and one workspace share, made anew for each test."""

import os
import shutil
import subprocess
import uuid

import pytest

from keyvm.runtimes.abilities import PROFILES

ENV = {f"GIT_{who}_{what}": "a@b.test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
ENV |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "protocol.file.allow", "GIT_CONFIG_VALUE_0": "always"}
# `main` and `other` differ in a protected file, and in the plain files before and after it.
START = """
git init -qb main; mkdir .vscode src
echo {unique} >unique; echo 1 >.a; echo 1 >src/z; echo one >.vscode/settings.json; echo gone >gone
git add .; git commit -qm one
git switch -qc other; echo 2 >.a; echo 2 >src/z; echo two >.vscode/settings.json; git rm -q gone
mkdir new; echo new >new/file; git add .; git commit -qm two; git switch -q main
"""
FILES = "find . -path ./.git -prune -o -printf '%p %m %l\\n' -type f -exec cksum {} + | sort"


class Project:
    def __init__(self, path, workspace):
        self.path = path
        self.workspace = workspace

    def host(self, script):
        done = subprocess.run(
            ["bash", "-ec", script], cwd=self.path, env=os.environ | ENV, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def run(self, script, **fields):
        return self.workspace.run(
            f"set -e\n{script}", cwd=str(self.path), env=ENV, timeout_ms=300_000, **fields
        )

    def guest(self, script):
        result = self.run(script)
        assert result.exit_code == 0, (result.stdout, result.stderr, result.excerpts["notices"])
        return result.stdout.strip()

    def refused(self, script, **fields):
        """Return the remarks on a script that must fail."""
        result = self.run(script, **fields)
        assert result.exit_code, script
        return " ".join(result.excerpts["notices"])

    def state(self):
        return self.host(
            f"{FILES}; git status --porcelain; git ls-files -s; git rev-parse HEAD; cat .git/HEAD"
        )

    def succeeding(self, attempts):
        """Run each script as root, all in one command, and return those that did not fail."""
        lines = (
            f"( set -e; {one}\n) >/dev/null 2>&1; [ $? != 0 ] || echo {at}" for at, one in enumerate(attempts)
        )
        result = self.run("set +e\n" + "\n".join(lines), user="root")
        return [attempts[int(at)] for at in result.stdout.split()]


@pytest.fixture(scope="module")
def mounted(shared_daemon, runtime, tmp_path_factory):
    if "guarded_mounts" not in PROFILES[runtime].abilities:
        pytest.skip(f"{runtime} protects nothing")
    path = tmp_path_factory.mktemp("git") / "my project"
    path.mkdir()
    mount = {"host_path": str(path), "guest_path": str(path), "hide": [".env"], "private": ["node_modules"]}
    workspace = shared_daemon.open(mounts=[mount])
    workspace.sh("sudo git config --system safe.directory '*'")
    yield Project(path, workspace)
    shared_daemon.delete_workspaces(keep=shared_daemon.kept)


@pytest.fixture
def project(mounted):
    for path in [*mounted.path.iterdir(), *mounted.path.parent.iterdir()]:
        if path.is_dir() and not path.is_symlink():
            if path != mounted.path and path.name != "node_modules":
                shutil.rmtree(path)
        else:
            path.unlink()
    mounted.host(START.format(unique=uuid.uuid4()))
    mounted.run("rm -rf ~/* node_modules")
    return mounted
