"""Other people's SDKs and suites, each in an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from client.support import ROOT
from server.e2b.sdk import variables
from uv import find_uv_bin

FOLDER = Path(sys.prefix, "e2b")


@pytest.fixture(scope="session")
def tools():
    """Inspect's adapter needs Python 3.12, and the JavaScript SDK needs Node 22."""
    if not (FOLDER / "tools/bin/node").exists():
        create = ["micromamba", "create", "-qy", "-p", FOLDER / "tools", "--override-channels"]
        subprocess.run([*create, "-c", "conda-forge", "python=3.12", "nodejs=22"], check=True)
    return FOLDER / "tools/bin"


@pytest.fixture(scope="session")
def python_with(tools):
    def install(lock):
        uv = [find_uv_bin(), "--quiet", "--system-certs"]
        subprocess.run(
            [*uv, "venv", "--allow-existing", "-p", tools / "python3.12", FOLDER / lock], check=True
        )
        python = FOLDER / lock / "bin/python"
        subprocess.run([*uv, "pip", "sync", "-p", python, ROOT / f"requirements/{lock}.txt"], check=True)
        return python

    return install


@pytest.fixture
def env(daemon, tools):
    # Asking for the desktop has the whole default template built, with its kernel.
    daemon.open(template="default", computer_use=True)
    quiet = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    return os.environ | variables(daemon) | quiet | {"PATH": f"{tools}:{os.environ['PATH']}"}
