"""The benchmarks are not run here, but a move in the source or the tests must not break them unseen."""

import os
import subprocess
import sys

from client.support import ROOT


def test_every_benchmark_loads():
    env = os.environ | {"PYTHONPATH": "tests"}
    done = subprocess.run(
        [sys.executable, "-m", "bench", "absent"], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.stderr.startswith("No benchmark is named absent"), done.stderr
