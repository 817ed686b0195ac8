import pytest
from slow.desktop.using import open_desktop


@pytest.fixture(scope="module")
def shared_machine(shared_daemon):
    workspace = open_desktop(shared_daemon)
    shared_daemon.kept.add(workspace.id)
    yield workspace
    shared_daemon.kept.remove(workspace.id)
    shared_daemon.delete_workspaces(keep=shared_daemon.kept)


@pytest.fixture
def machine(shared_machine):
    """With the app served. Its desktop is stopped after the test."""
    yield shared_machine
    assert shared_machine.request("DELETE", "/computer").is_success


@pytest.fixture
def computer(client, machine):
    return client.get(machine.key).computer


@pytest.fixture
def browser(client, shared_machine):
    return client.get(shared_machine.key).browser
