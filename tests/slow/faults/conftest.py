import contextlib

import pytest
from slow.faults.forked import ForkedDaemon
from slow.faults.points import Points
from slow.faults.world import World


@pytest.fixture
def points():
    with contextlib.closing(Points()) as listening:
        yield listening


@pytest.fixture
def new_world(request, points, tmp_path):
    def make(runtime, **env):
        daemon = ForkedDaemon(tmp_path / "home", KEYVM_RUNTIME=runtime, KEYVM_FAULT_PORT=points.port, **env)
        request.addfinalizer(daemon.tear_down)
        return World(daemon.start())

    return make


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    kills = sum(dict(report.user_properties).get("kills", 0) for report in reports)
    if kills:
        terminalreporter.write_line(f"{kills} kills were survived")
