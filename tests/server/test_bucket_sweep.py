"""Deleting unused blobs and images from a cluster's bucket, which is in memory here."""

import asyncio
from datetime import timedelta

import pytest
from obstore.store import MemoryStore

from keyvm import KeyvmError
from keyvm.server.cluster.storage.bucket import Bucket, BucketBlobs
from keyvm.server.cluster.storage.images import Images
from keyvm.server.cluster.storage.sweep import Roots, sweep
from keyvm.store.records import now


@pytest.fixture
def bucket():
    bucket = Bucket.__new__(Bucket)
    bucket._store = MemoryStore()
    return bucket


def sweep_after(days, bucket, blobs=(), steps=(), images=()):
    sweep(bucket, Roots(blobs, steps, images), now() + timedelta(days=days))


def test_only_what_nothing_has_used_for_long_is_deleted(bucket, tmp_path):
    used, step, unused = BucketBlobs(tmp_path, bucket).put(b"used", b"step", b"unused")
    sweep_after(0.5, bucket)
    assert len(bucket.keys("blobs")) == 3
    for _ in range(2):
        sweep_after(2, bucket, [used], [step])
        assert bucket.keys("trash") == [f"trash/blobs/{unused}"]
    sweep_after(8, bucket, [used], [step])
    assert set(bucket.keys("")) == {f"blobs/{used}", f"blobs/{step}"}
    for _ in range(2):
        sweep_after(31, bucket, [used], [step])
    assert bucket.keys("") == [f"blobs/{used}"]


def test_a_blob_that_is_named_just_as_it_is_swept_is_not_lost(bucket, tmp_path):
    (name,) = BucketBlobs(tmp_path / "writer", bucket).put(b"late")
    sweep_after(2, bucket)
    assert BucketBlobs(tmp_path / "reader", bucket).path(name).read_bytes() == b"late"
    sweep_after(20, bucket, [name])
    assert bucket.keys("") == [f"blobs/{name}"]


def test_a_node_whose_cache_outlasts_a_sweep_uploads_the_blob_again(bucket, tmp_path):
    writer = BucketBlobs(tmp_path / "writer", bucket)
    (name,) = writer.put(b"again")
    for _ in range(2):
        sweep_after(8, bucket)
    assert not writer.use(name)
    writer.put(b"again")
    assert BucketBlobs(tmp_path / "reader", bucket).path(name).read_bytes() == b"again"


def test_an_unused_base_goes_with_its_disk_and_the_programs_stay(bucket, tmp_path):
    def node(name):
        return Images(bucket, tmp_path / name, tmp_path / "cache")

    def content_on(name, image):
        asyncio.run(node(name).download([image]))
        return (tmp_path / name / image / "file").read_text()

    needs = {"layers-a": ["layers-a", "disk-a", "tools-a"], "layers-b": ["layers-b", "disk-b"]}
    writer = node("writer")
    for base, images in needs.items():
        for image in images:
            (tmp_path / "writer" / image).mkdir(parents=True)
            (tmp_path / "writer" / image / "file").write_text(image)
        asyncio.run(writer.publish(images, base))
    sweep_after(2, bucket)
    assert content_on("early", "disk-b") == "disk-b"
    asyncio.run(writer.publish(["layers-b"]))
    sweep_after(8, bucket, images=["layers-b"])
    assert [content_on("late", one) for one in ("layers-b", "disk-b", "tools-a")] == [
        "layers-b",
        "disk-b",
        "tools-a",
    ]
    packs = sorted(key.split("/")[1] for key in bucket.keys("") if key.endswith(".pack"))
    assert packs == ["disk-b", "layers-b", "tools-a"]
    with pytest.raises(KeyvmError, match="missing"):
        content_on("late", "layers-a")
