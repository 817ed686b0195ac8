"""The releases whose stored data every later one must open, and their code from git's history.

To add a release, append its commit to RELEASES. `python -m releases.history` builds the images of each, for
tests that run where nothing can be fetched.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASES = ["664a13b47aa6892bc4fb5de2c4d210b02a6318e1"]
_ROOT = Path(__file__).parents[2]


def short(commit):
    return commit[:7]


def check_out(commit, folder):
    """Return the environment in which `python -m keyvm` runs that commit's code."""
    archive = subprocess.run(["git", "-C", _ROOT, "archive", commit, "src"], capture_output=True)
    assert archive.returncode == 0, (
        f"These tests run the release {short(commit)}, which they take from git's history, and git said: "
        f"{archive.stderr.decode().strip()}. Run them in a full clone, or run `git fetch --unshallow`."
    )
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    env = {"PYTHONPATH": str(folder / "src")}
    locate = [sys.executable, "-c", "import keyvm; print(keyvm.__file__)"]
    imported = subprocess.check_output(locate, env=os.environ | env, text=True)
    assert imported.startswith(str(folder)), f"Python prefers {imported.strip()} to the release's code."
    return env


if __name__ == "__main__":
    for release in RELEASES:
        with tempfile.TemporaryDirectory() as scratch:
            own = check_out(release, Path(scratch)) | {"KEYVM_HOME": f"{scratch}/home"}
            subprocess.run([sys.executable, "-m", "keyvm", "setup"], env=os.environ | own, check=True)
