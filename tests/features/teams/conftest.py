import itertools

import pytest
from features.teams.people import PLANS, Server, running


@pytest.fixture(scope="session")
def shared_server(request, tmp_path_factory):
    env = {"KEYVM_FREEZE_AFTER_SECONDS": 1, "KEYVM_EGRESS_PERMIT": "127.0.0.1"}
    env |= {"KEYVM_PUBLIC_URL": "https://keyvm.test", "KEYVM_SIGNUP": "open"}
    folder = tmp_path_factory.mktemp("team")
    if request.config.pluginmanager.has_plugin("clusters.as_shared"):
        (folder / "plans.toml").write_text(PLANS)
        with request.getfixturevalue("stand_in")(KEYVM_PLANS_FILE=folder / "plans.toml", **env) as front:
            yield Server(front.home)
    else:
        with running(folder, **env) as server:
            yield server


_visitors = itertools.count(1)


@pytest.fixture
def server(shared_server):
    """Each test comes from an address of its own, as through a proxy, and so has its own share of guesses."""
    shared_server.http.headers["X-Forwarded-For"] = f"2001:db8::{next(_visitors):x}"
    yield shared_server
    shared_server.delete_workspaces()


@pytest.fixture
def owner(server):
    return server.sign_up()


@pytest.fixture
def new_server(request, tmp_path):
    def make(**env):
        server = Server(tmp_path / "home", **env)
        request.addfinalizer(server.tear_down)
        return server

    return make
