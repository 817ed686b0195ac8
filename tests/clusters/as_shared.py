"""A pytest plugin that makes a cluster's front the shared daemon, so that every call crosses nodes.

A run has one cluster, so it takes either the tests of a team's server or the others.
"""

import contextlib

import pytest

from clusters.cluster import Cluster

_OWN_DAEMONS = {"new_daemon", "new_server", "drowsy_daemon", "emulated", "gvisor"}


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    @contextlib.contextmanager
    def front(**env):
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), KEYVM_RELEASE_AFTER_SECONDS=2, **env)
        try:
            yield cluster.start().front
        finally:
            cluster.tear_down()

    return front


def pytest_collection_modifyitems(config, items):
    shared = (
        "shared_server" if any("shared_server" in item.fixturenames for item in items) else "shared_daemon"
    )

    def applies(item):
        is_shared = shared in item.fixturenames and not _OWN_DAEMONS & set(item.fixturenames)
        return is_shared and not item.get_closest_marker("single_host")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
