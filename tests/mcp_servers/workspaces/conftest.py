from contextlib import ExitStack

import pytest
from client.support import kill_machine
from mcp_servers.workspaces.driver import OnKey, connect


@pytest.fixture(scope="module")
def shared_server(shared_daemon):
    with connect(shared_daemon.env) as driver:
        yield driver


@pytest.fixture
def server(shared_server, daemon):
    """Asking for `daemon` has the test's workspaces deleted after it."""
    return shared_server


@pytest.fixture
def workspace(server, key):
    on_key = OnKey(server, key)
    on_key.id = on_key.call("workspace_open", template="minimal")["workspace"]["id"]
    return on_key


@pytest.fixture
def configured(daemon):
    """Starts a server with more variables."""
    with ExitStack() as stack:
        yield lambda **variables: stack.enter_context(connect(daemon.env | variables))


@pytest.fixture
def slow_to_wake(emulated, key):
    """A workspace that needs a cold boot, on a server that waits one second for a wake."""
    with connect(emulated.env | {"KEYVM_WAKE_TIMEOUT_MS": "1000"}) as server:
        kill_machine(emulated, emulated.open(key).id)
        yield server, OnKey(server, key)
    emulated.delete_workspaces()
