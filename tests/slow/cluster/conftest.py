import pytest
from clusters.cluster import Cluster
from features.teams.people import PLANS
from slow.cluster.earlier import fill_home

HOST_MIB = 4096
_SETTINGS = {
    "KEYVM_LEASE_SECONDS": 6,
    "KEYVM_RELEASE_AFTER_SECONDS": 2,
    "KEYVM_HIBERNATE_AFTER_SECONDS": 3600,
    "KEYVM_CAPACITY_WAIT_SECONDS": 20,
    "KEYVM_EGRESS_PERMIT": "10.77.0.1",
}


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """Made of a single host's home that has been used."""
    (plans := (folder := tmp_path_factory.mktemp("cluster")) / "plans.toml").write_text(PLANS)
    cluster = Cluster(folder, KEYVM_PLANS_FILE=plans, **_SETTINGS)
    try:
        cluster.earlier = fill_home(cluster.source)
        yield cluster.start(HOST_MIB)
    finally:
        cluster.tear_down()


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.recover()
    shared_cluster.front.delete_workspaces(keep=shared_cluster.earlier.ids)
