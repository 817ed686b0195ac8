import pytest
from e2b import Sandbox
from server.e2b.sdk import variables


@pytest.fixture(scope="module")
def sdk_variables(shared_daemon):
    return variables(shared_daemon)


@pytest.fixture
def create(daemon, sdk_variables, monkeypatch):
    for name, value in sdk_variables.items():
        monkeypatch.setenv(name, value)
    return lambda template="minimal", **options: Sandbox.create(template, **options)


@pytest.fixture
def sandbox(create):
    return create()
