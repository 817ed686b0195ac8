import pytest
from client.relay import Relay

from keyvm import Client


@pytest.fixture
def workspace(client, key):
    return client.open(key, template="minimal")


@pytest.fixture
def relay(daemon):
    with Relay(daemon) as relay:
        yield relay


@pytest.fixture
def relayed(daemon, relay, key):
    with Client(api_url=relay.url, api_key=daemon.api_key) as client:
        yield client.open(key, template="minimal")
