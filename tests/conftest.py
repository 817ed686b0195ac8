import itertools
import uuid

import pytest
from harness import Daemon
from hypothesis import settings
from mcp_servers.shell.driver import User

from keyvm import Client
from keyvm.runtimes.abilities import PROFILES, runtime_with

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_daemon(request, tmp_path_factory):
    if request.config.pluginmanager.has_plugin("clusters.as_shared"):
        with request.getfixturevalue("stand_in")() as front:
            yield front
        return
    daemon = Daemon(tmp_path_factory.mktemp("home"))
    try:
        yield daemon.start()
    finally:
        daemon.tear_down()


@pytest.fixture
def daemon(shared_daemon):
    """The daemon of the whole run. The workspaces that a test makes are deleted after it."""
    yield shared_daemon
    shared_daemon.delete_workspaces(keep=shared_daemon.kept)


@pytest.fixture(scope="module")
def ws(shared_daemon):
    """One workspace for a module whose tests do not disturb each other."""
    workspace = shared_daemon.open()
    shared_daemon.kept.add(workspace.id)
    yield workspace
    shared_daemon.kept.remove(workspace.id)
    shared_daemon.delete_workspaces(keep=shared_daemon.kept)


@pytest.fixture
def new_daemon(request, tmp_path):
    """Makes daemons with homes of their own. With start=False, a client has to start it."""
    numbers = itertools.count()

    def make(start=True, home=None, **env):
        daemon = Daemon(home or tmp_path / f"home{next(numbers)}", **env)
        request.addfinalizer(daemon.tear_down)
        return daemon.start() if start else daemon

    return make


@pytest.fixture
def user(daemon, tmp_path_factory):
    return User(daemon.env, tmp_path_factory.mktemp("user"))


@pytest.fixture
def key():
    return f"test/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def runtime(shared_daemon):
    """The name of the one under test."""
    workspace = shared_daemon.open()
    shared_daemon.finish(workspace.request("DELETE"))
    return workspace.reply["workspace"]["runtime"]


@pytest.fixture
def needs(runtime):
    def skip_without(ability):
        if ability not in PROFILES[runtime].abilities:
            pytest.skip(f"{runtime} lacks {ability}; this runs on {runtime_with(ability)}")

    return skip_without


def _daemon_on(tmp_path_factory, **env):
    daemon = Daemon(tmp_path_factory.mktemp("home"), **env)
    try:
        yield daemon.start()
    finally:
        daemon.tear_down()


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    """A daemon whose cold boots take seconds, on any host."""
    yield from _daemon_on(tmp_path_factory, KEYVM_RUNTIME="qemu", KEYVM_ACCELERATOR="tcg")


@pytest.fixture(scope="session")
def gvisor(tmp_path_factory):
    """A daemon that parks at once."""
    env = {"KEYVM_FREEZE_AFTER_SECONDS": 0.5, "KEYVM_HIBERNATE_AFTER_SECONDS": 1}
    yield from _daemon_on(tmp_path_factory, KEYVM_RUNTIME="gvisor", **env)


@pytest.fixture(scope="session")
def drowsy_daemon(tmp_path_factory):
    env = {
        "KEYVM_FREEZE_AFTER_SECONDS": 0.4,
        "KEYVM_HIBERNATE_AFTER_SECONDS": 1.5,
        "KEYVM_SESSION_IDLE_SECONDS": 4,
    }
    yield from _daemon_on(tmp_path_factory, **env)


@pytest.fixture
def drowsy(drowsy_daemon):
    """A daemon that parks soon, and ends sessions after four idle seconds."""
    yield drowsy_daemon
    drowsy_daemon.delete_workspaces()


@pytest.fixture
def client(daemon):
    with Client(api_url=daemon.url, api_key=daemon.api_key) as client:
        yield client


@pytest.fixture
def sdk(daemon, monkeypatch):
    import shardflux

    # Without these it would call the vendor.
    monkeypatch.setenv("SHARDFLUX_NO_UPDATE_CHECK", "1")
    monkeypatch.setenv("SHARDFLUX_API_URL", daemon.url)
    monkeypatch.setenv("SHARDFLUX_API_KEY", daemon.api_key)
    with shardflux.Shardflux() as client:
        yield client


@pytest.fixture
def name():
    """Fit for a volume or a template."""
    return f"t{uuid.uuid4().hex[:12]}"
