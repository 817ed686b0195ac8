"""The ranges in pyproject.toml: every platform can install them, and their lowest versions work."""

import os
import subprocess

import pytest
from client.support import ROOT
from uv import find_uv_bin

PLATFORMS = {
    "x86_64-manylinux_2_28": {"google-re2", "uvloop"},
    "aarch64-manylinux_2_28": {"google-re2", "uvloop"},
    "aarch64-apple-darwin": {"microsandbox", "uvloop"},
    "x86_64-apple-darwin": {"uvloop"},
    "x86_64-pc-windows-msvc": {"microsandbox"},
}
# These reach every dependency: the command line, the daemon, both MCP servers, sign-in and the bucket.
SAMPLE = """
    cli common/test_portable.py common/test_schema.py features/file_first/test_workspaces.py
    features/teams/test_hosted.py features/teams/test_oidc.py features/teams/test_people.py
    mcp_servers/shell/test_init.py mcp_servers/workspaces/test_tools.py resources/test_secrets.py
    runtimes/mounts/test_watching.py server/test_bucket.py server/test_request_limits.py
"""


def uv(*arguments, **env):
    return subprocess.check_output(
        [find_uv_bin(), "-q", *arguments], cwd=ROOT, env=os.environ | env, text=True
    )


@pytest.mark.parametrize("python", ["3.11", "3.13"])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_each_platform_has_wheels_of_all_that_it_needs(platform, python):
    wanted = ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:"]
    pins = uv("pip", "compile", "pyproject.toml", "--no-annotate", *wanted, MACOSX_DEPLOYMENT_TARGET="14.0")
    names = {line.partition("==")[0] for line in pins.splitlines()}
    assert names & {"google-re2", "microsandbox", "uvloop"} == PLATFORMS[platform]


@pytest.mark.timeout(1800)
def test_the_lowest_versions_work(tmp_path):
    python = tmp_path / "venv/bin/python"
    uv("venv", "--python", "/usr/bin/python3", tmp_path / "venv")
    lowest = ["--resolution", "lowest-direct", "--only-binary", ":all:", "--extra", "cluster"]
    (pins := tmp_path / "pins.txt").write_text(
        uv("pip", "compile", "pyproject.toml", "--python", python, *lowest)
    )
    uv("pip", "install", "--python", python, "-r", pins, "--group", "dev", "-e", ".")
    for command in (["--help"], ["ws", "open", "--help"]):
        subprocess.run([python, "-m", "keyvm", *command], check=True, stdout=subprocess.DEVNULL)
    tests = [f"tests/{name}" for name in SAMPLE.split()]
    subprocess.run(
        [python, "-m", "pytest", "-q", "--tb=short", "-m", "not heavy", *tests], cwd=ROOT, check=True
    )
