import uuid

import pytest
from clusters.servers import S3_ENV
from harness import HELD, Counter, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st

from keyvm.server.cluster.storage import chunks
from keyvm.server.cluster.storage.bucket import Bucket

MIB = 1 << 20


def _suspend_durably(cluster, workspace):
    """What it has added to the bucket."""
    before = cluster.s3.keys(f"workspaces/{workspace.id}")
    assert workspace.suspend(durable=True)["durable"]
    return {
        key: size for key, size in cluster.s3.keys(f"workspaces/{workspace.id}").items() if key not in before
    }


def test_only_changed_chunks_go_up_compressed_and_dead_ones_are_deleted(cluster):
    workspace = cluster.front.open()
    workspace.sh("head -c 60M /dev/urandom >m-random; yes | head -c 100M >n-repeated")
    assert 60 * MIB < sum(_suspend_durably(cluster, workspace).values()) < 90 * MIB
    workspace.resume()
    workspace.sh("head -c 10M /dev/urandom >a-first-in-its-folder")
    assert 10 * MIB < sum(_suspend_durably(cluster, workspace).values()) < 30 * MIB
    workspace.resume()
    workspace.sh("rm m-random")
    _suspend_durably(cluster, workspace)
    assert sum(cluster.s3.keys(f"workspaces/{workspace.id}").values()) < 50 * MIB


def test_without_s3_a_suspend_is_not_called_durable_until_it_is(cluster):
    first, second, _ = cluster.workers
    counter = Counter(workspace := cluster.front.reach(first.open()))
    away = cluster.front.reach(second.open())
    assert away.suspend(durable=True)["durable"]
    cluster.leave_open(first)
    cluster.s3.stop()

    failed = away.operate("/resume")
    assert (failed["error"]["code"], failed["error"]["retryable"]) == ("workspace_storage_unavailable", True)
    assert workspace.operate("/snapshot")["error"]["details"]["reason"] == "bucket_unavailable"
    assert (workspace.json("GET", "/checkpoints")["data"], counter.next()) == ([], 1)
    path = f"/v1/operations/{workspace.operate('/suspend')['id']}"
    failures = first.log.count("an upload failed")
    wait_until(lambda: first.log.count("an upload failed") > failures, "an upload to fail")
    result = cluster.front.api.get(path).json()["operation"]["result"]
    assert (result["durable"], result["durability"]["state"]) == (False, "pending")
    assert cluster.status()["not_durable"] == 1

    cluster.s3.start()
    wait_until(
        lambda: cluster.front.api.get(path, headers=HELD).json()["operation"]["result"]["durable"], "S3"
    )
    assert away.resume()["memory_restored"]
    cluster.leave_open(second)
    assert workspace.resume()["memory_restored"]
    assert (counter.next(), cluster.node_of(workspace.id)) == (2, second)


@pytest.mark.parametrize("suffix", [".pack", ".manifest"])
def test_a_damaged_object_is_named_and_nothing_is_restored_from_it(cluster, suffix):
    first, second, _ = cluster.workers
    counter = Counter(workspace := cluster.front.reach(first.open()))
    key = max(
        (size, key) for key, size in _suspend_durably(cluster, workspace).items() if key.endswith(suffix)
    )[1]
    whole = bytes(cluster.s3.objects.get(key).bytes())
    middle = len(whole) // 2
    cluster.s3.objects.put(key, whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
    cluster.leave_open(second)
    wait_until(lambda: not cluster.node_of(workspace.id), "its node to let go of it")

    error = workspace.operate("/resume")["error"]
    assert (error["details"]["reason"], key in error["message"]) == ("object_damaged", True)
    assert (workspace.view()["observed_state"], workspace.pids) == ("suspended", [])
    cluster.s3.objects.put(key, whole)
    assert workspace.resume()["memory_restored"]
    assert counter.next() == 1


def test_a_nodes_cache_gives_up_the_least_recently_used(cluster):
    node = cluster.workers[0]
    node.restart(KEYVM_NODE_CACHE_MIB=400)
    older, newer = node.open(), node.open()
    for workspace in (older, newer):
        workspace.sh(f"echo {workspace.id} >name; yes | head -c 200M >large")
        if workspace is older:
            workspace.result("/snapshot", label="kept")
        assert workspace.suspend(durable=True)["durable"]
    wait_until(
        lambda: not cluster.node_of(newer.id) and not (node.home / "machines" / older.id).exists(), "a sweep"
    )
    wait_until(lambda: not list(node.home.glob("checkpoints/*")), "its checkpoint to go too")
    assert (node.home / "machines" / newer.id).exists()
    assert older.result("/rollback", checkpoint="kept")["memory_restored"]
    assert older.sh("cat name") == older.id


_RUNS = st.tuples(st.integers(0, 3 * MIB), st.binary(min_size=1, max_size=700), st.integers(1, 900))
_FOLDERS = st.dictionaries(st.sampled_from(["a", "b c", "\u00e9"]), st.lists(_RUNS, max_size=3), max_size=3)


def test_any_sequence_of_folders_comes_back_as_it_went_up(shared_cluster, tmp_path, monkeypatch):
    for name, value in S3_ENV.items():
        monkeypatch.setenv(name, value)
    bucket = Bucket("s3://keyvm/chunks")

    @given(st.lists(_FOLDERS, min_size=1, max_size=3))
    @settings(max_examples=25)
    def check(versions):
        manifest = chunks.Manifest()
        for files in versions:
            (source := tmp_path / uuid.uuid4().hex).mkdir()
            for name, runs in files.items():
                with (source / name).open("wb") as file:
                    for offset, pattern, count in runs:
                        file.seek(offset)
                        file.write(pattern * count)
            manifest = chunks.upload(bucket, "any/0", {"tree": source}, manifest)
            chunks.download(bucket, manifest, {"tree": (copy := source.with_suffix(".copy"))})
            assert {one.name: one.read_bytes() for one in copy.iterdir()} == {
                name: (source / name).read_bytes() for name in files
            }

    check()
