import subprocess
import sys

import pytest
from client.support import ROOT, client_of, eventually
from harness import Daemon

from keyvm import KeyvmError

# Those of the figures in docs/decide.md.
MEASURED_WITH = ["torch==2.13.0", "transformers==5.27.1"]


@pytest.fixture(scope="session")
def with_extra(tmp_path_factory):
    """The command of an installation that has the extra, which is too large for the tests' own."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-compile", f"{ROOT}[decide]", *MEASURED_WITH], check=True)
    return folder / "bin/keyvm"


@pytest.fixture(scope="session")
def deciding(tmp_path_factory, with_extra):
    daemon = Daemon(tmp_path_factory.mktemp("home"), KEYVM_DECIDE_MODEL="local")
    try:
        subprocess.run([with_extra, "env"], env=daemon.env, check=True, capture_output=True)
        yield daemon
    finally:
        daemon.tear_down()


@pytest.fixture
def client(deciding):
    """Once the model has been fetched and loaded."""
    choices = [{"value": word, "description": word} for word in ("a", "b")]

    def answers():
        try:
            return client.decide("a", [{"name": "a", "instructions": "a", "choices": choices}])
        except KeyvmError as error:
            if "still being fetched" not in error.message:
                raise

    with client_of(deciding) as client:
        eventually(answers, 550)
        yield client
