import pytest
from client.support import client_of

MIB = 1 << 20


# One of the workers is the keeper, which takes the requests about volumes, and two are not.
@pytest.mark.parametrize("number", range(3))
def test_every_node_reports_and_changes_a_volume_as_the_node_that_has_it(cluster, name, number):
    holder = cluster.workers[number]
    with client_of(cluster.front) as client:
        volume = client.volumes.open(name)
        workspace = holder.open(volumes={"/data": name})
        assert cluster.node_of(volume.id) is holder
        for size in range(1, 5):
            workspace.write("/data/file", bytes(size * MIB))
            assert client.volumes.get(name).usage.used_bytes // MIB == size
            workspace.write("/data/file", bytes(9 * MIB))
            opened = client.volumes.open(name, quota_gib=size + 1)
            assert (opened.quota_gib, opened.usage.used_bytes // MIB) == (size + 1, 9)
        (stored,) = cluster.postgres.query(
            "SELECT quota_gib, used_bytes FROM volumes WHERE id = %s", volume.id
        )
        assert (stored["quota_gib"], stored["used_bytes"] // MIB) == (5, 9)
        client.volumes.delete(name, force=True)
        assert not (holder.home / "volumes/v1" / volume.id).exists()
