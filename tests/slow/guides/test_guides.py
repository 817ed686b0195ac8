import subprocess
import sys

import pytest
from client.support import examples


@pytest.mark.parametrize("page", ["data-assistant.md", "app-builder.md", "code.md"])
def test_the_pages_code_runs(daemon, shared_default, tmp_path, page):
    subprocess.run(
        [sys.executable, "-c", "\n".join(examples(page, "python"))], env=daemon.env, cwd=tmp_path, check=True
    )
