import contextlib

import pytest
from slow.faults.points import Points


@pytest.fixture
def points():
    with contextlib.closing(Points()) as listening:
        yield listening


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    kills = sum(dict(report.user_properties).get("kills", 0) for report in reports)
    terminalreporter.write_line(f"{kills} kills were survived")
