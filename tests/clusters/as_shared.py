"""A pytest plugin that makes a cluster's front the shared daemon, so that every call crosses nodes."""

import pytest

from clusters.cluster import Cluster

_OWN_DAEMONS = {"new_daemon", "drowsy_daemon", "emulated", "gvisor"}


@pytest.fixture(scope="session")
def stand_in_daemon(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), KEYVM_RELEASE_AFTER_SECONDS=2)
    try:
        yield cluster.start().front
    finally:
        cluster.tear_down()


def pytest_collection_modifyitems(config, items):
    def applies(item):
        is_shared = "shared_daemon" in item.fixturenames and not _OWN_DAEMONS & set(item.fixturenames)
        return is_shared and not item.get_closest_marker("single_host")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
