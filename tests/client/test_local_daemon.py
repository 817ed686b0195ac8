import subprocess
import sys

import psutil
import pytest

from keyvm import Client, KeyvmError
from keyvm.client import ClientConfig


def test_racing_starts_end_with_one_daemon(new_daemon):
    daemon = new_daemon(start=False)
    code = "import keyvm; print(keyvm.Client().daemon_status().pid)"
    racers = [
        subprocess.Popen([sys.executable, "-c", code], env=daemon.env, stdout=subprocess.PIPE)
        for _ in range(4)
    ]
    assert {int(racer.communicate()[0]) for racer in racers} == {daemon.pid}
    serving = [
        process.pid
        for process in psutil.process_iter(["cmdline", "environ"])
        if (process.info["cmdline"] or [])[-1:] == ["serve"]
        and (process.info["environ"] or {}).get("KEYVM_HOME") == str(daemon.home)
    ]
    assert serving == [daemon.pid]


def test_a_daemon_that_cannot_start_is_quoted(new_daemon):
    daemon = new_daemon(start=False)
    config = ClientConfig.from_env(daemon.env | {"KEYVM_FREEZE_AFTER_SECONDS": "soon"})
    with Client(config) as client, pytest.raises(KeyvmError) as failure:
        client.me()
    assert failure.value.reason == "daemon_start_failed"
    assert "freeze_after_seconds" in failure.value.message.lower()


def test_a_home_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "file").touch()
    config = ClientConfig.from_env({"KEYVM_HOME": str(tmp_path / "file" / "home")})
    with Client(config) as client, pytest.raises(KeyvmError, match="KEYVM_HOME"):
        client.me()
