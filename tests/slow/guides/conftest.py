import pytest
from client.support import client_of


@pytest.fixture(scope="module")
def shared_default(shared_daemon):
    """A workspace of the default template. Asking for its desktop has the whole template built."""
    workspace = shared_daemon.open(template="default", computer_use=True, egress={"mode": "registries"})
    shared_daemon.kept.add(workspace.id)
    yield workspace
    shared_daemon.kept.remove(workspace.id)
    shared_daemon.delete_workspaces(keep=shared_daemon.kept)


@pytest.fixture
def default(daemon, shared_default):
    with client_of(daemon) as client:
        yield client.get(shared_default.key)
