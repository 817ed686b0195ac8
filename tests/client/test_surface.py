"""What can be checked without a daemon."""

import inspect
import socket
import subprocess
import sys

import pytest

import keyvm
from keyvm.client import ClientConfig, KeyvmError, blocking

KEY = "sfk_" + "a" * 16 + "_secret"
TWINS = [
    (blocking.Client, blocking.AsyncClient),
    (blocking.Workspace, blocking.AsyncWorkspace),
    (blocking.Commands, blocking.AsyncCommands),
    (blocking.Files, blocking.AsyncFiles),
    (blocking.Terminals, blocking.AsyncTerminals),
    (blocking.Processes, blocking.AsyncProcesses),
    (blocking.Browser, blocking.AsyncBrowser),
    (blocking.Computer, blocking.AsyncComputer),
    (blocking.Git, blocking.AsyncGit),
    (blocking.Executions, blocking.AsyncExecutions),
    (blocking.Revisions, blocking.AsyncRevisions),
    (blocking.Templates, blocking.AsyncTemplates),
    (blocking.Volumes, blocking.AsyncVolumes),
    (blocking.Secrets, blocking.AsyncSecrets),
    (blocking.Approvals, blocking.AsyncApprovals),
    (blocking.Logins, blocking.AsyncLogins),
]


@pytest.mark.parametrize(("sync", "twin"), TWINS)
def test_every_async_method_has_its_blocking_twin(sync, twin):
    def public(cls, kind):
        return {name: method for name, method in inspect.getmembers(cls, kind) if not name.startswith("_")}

    wrapped = {name: method.__wrapped__ for name, method in public(sync, inspect.isfunction).items()}
    assert wrapped == public(twin, inspect.iscoroutinefunction)


def test_importing_the_package_loads_no_client():
    code = "import sys, keyvm; print(sorted({'httpx', 'pydantic', 'anyio'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert all(getattr(keyvm, name) for name in keyvm.__all__)


@pytest.mark.parametrize(
    ("env", "url"),
    [
        ({}, None),
        ({"SHARDFLUX_BASE_URL": "https://d.test"}, "https://d.test"),
        ({"SHARDFLUX_BASE_URL": "https://d.test", "SHARDFLUX_API_URL": "https://c.test"}, "https://c.test"),
        ({"SHARDFLUX_API_URL": "https://c.test", "KEYVM_BASE_URL": "http://[::1]:1"}, "http://[::1]:1"),
        ({"KEYVM_BASE_URL": "https://b.test", "KEYVM_API_URL": "http://localhost"}, "http://localhost"),
        ({"KEYVM_API_URL": "", "SHARDFLUX_API_URL": "https://c.test"}, "https://c.test"),
    ],
)
def test_our_spelling_wins_and_there_is_no_default_address(env, url):
    config = ClientConfig.from_env(env | {"SHARDFLUX_API_KEY": KEY})
    assert (config.api_url, config.api_key) == (url, KEY)
    assert "secret" not in repr(config)


@pytest.mark.parametrize(
    "url",
    [
        "http://example.test",
        "http://127.0.0.1.example.test",
        "ftp://localhost",
        "localhost:80",
        "https://me:secret@example.test",
        "http://localhost:99999",
        "http://localhost:x",
    ],
)
def test_unsafe_or_malformed_urls_are_refused(url):
    with pytest.raises(KeyvmError, match="KEYVM_API_URL") as refusal:
        ClientConfig(url, KEY)
    assert "secret" not in str(refusal.value)


def test_a_daemon_that_is_not_there_is_a_retryable_error():
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        with keyvm.Client(api_url=url, api_key=KEY) as client, pytest.raises(KeyvmError) as failure:
            client.me()
    assert (failure.value.code, failure.value.retryable) == ("network_error", True)


@pytest.mark.parametrize("key", ["", "a\nb", "x" * 257, "\udcff"])
def test_a_bad_key_is_refused_before_any_request(key, tmp_path):
    with keyvm.Client(ClientConfig.from_env({"KEYVM_HOME": str(tmp_path / "home")})) as client:
        for call in (client.open, client.get):
            with pytest.raises(KeyvmError, match="key: ") as refusal:
                call(key)
            assert refusal.value.code == "validation_failed"
    assert not (tmp_path / "home").exists()
