import os
import shutil
import subprocess
from pathlib import Path

import pytest

INNER = Path(__file__).with_name("inner")


@pytest.mark.parametrize(
    ("lock", "file", "summary"),
    [
        ("e2b-frameworks", "with_langchain.py", "86 passed"),
        ("e2b-frameworks", "with_inspect.py", "41 passed, 9 xfailed"),
        ("e2b-frameworks", "with_pydantic_ai.py", "46 passed, 2 skipped"),
        ("e2b-frameworks", "with_interpreter.py", "4 passed"),
        ("e2b-openai", "with_openai_agents.py", "2 passed"),
    ],
)
def test_a_suite_passes(python_with, env, tmp_path, lock, file, summary):
    shutil.copy(INNER / file, tmp_path)
    mode = ["-o", "asyncio_mode=auto"] * (file == "with_langchain.py")
    command = [python_with(lock), "-m", "pytest", "-q", "--tb=line", "--timeout=120", "-rfsx", *mode, file]
    ended = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-12_000:] + ended.stderr
    assert ended.stdout.splitlines()[-1].startswith(summary), ended.stdout[-3000:]


def test_the_javascript_sdk(env, tmp_path):
    with_proxies = os.environ | {"PATH": env["PATH"]}
    subprocess.run(
        ["npm", "install", "--silent", "--prefix", tmp_path, "e2b@2"], env=with_proxies, check=True
    )
    shutil.copy(INNER / "with_node.mjs", tmp_path)
    subprocess.run(["node", "with_node.mjs"], env=env, cwd=tmp_path, check=True, timeout=120)
