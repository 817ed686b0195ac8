"""The store's locks, against a real PostgreSQL that drops connections."""

import asyncio
import contextlib
import time
import uuid

import psycopg
import pytest
from client.support import refused
from clusters.servers import FRONT, PgBouncer

from keyvm.server.cluster.database.postgres import PostgresStore
from keyvm.server.cluster.settings import ClusterSettings
from keyvm.store.records import StepRecord


@pytest.fixture
def url(shared_cluster):
    """Of a database of its own, which no node uses."""
    name = f"locks_{uuid.uuid4().hex}"
    shared_cluster.postgres.query(f"CREATE DATABASE {name}")
    return f"{shared_cluster.postgres.url.rpartition('/')[0]}/{name}"


@pytest.fixture
def stores(url):
    settings = ClusterSettings(database_url=url, s3_url="s3://unused")
    with (
        contextlib.closing(PostgresStore(settings)) as first,
        contextlib.closing(PostgresStore(settings)) as second,
    ):
        asyncio.run(first.migrate())
        yield first, second


def cut_the_locks_holder(url):
    holders = """SELECT pg_terminate_backend(pid, 10000) FROM pg_locks WHERE locktype = 'advisory'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
    with psycopg.connect(url, autocommit=True) as connection:
        assert connection.execute(holders).fetchall() == [(True,)]


def step(name, layer="a"):
    return StepRecord(id=name, layer=layer)


def test_a_store_that_has_lost_its_lock_changes_nothing_under_it(url, stores):
    first, second = stores

    async def story():
        inside = asyncio.Event()

        async def unrelated():
            await inside.wait()
            await first.save(step("unrelated"))

        other_request = asyncio.create_task(unrelated())
        async with first.locked("budget"):
            assert await first.find(StepRecord) == []
            cut_the_locks_holder(url)
            async with second.locked("budget"):
                await second.save(step("second"))
            with refused("store_unavailable"):
                await first.save(step("first"))
            inside.set()
            await other_request
            with refused("store_unavailable"):
                await first.migrate()
        async with first.locked("budget"):
            await first.save(step("again"))
        return await second.values(StepRecord, "id")

    assert sorted(asyncio.run(story())) == ["again", "second", "unrelated"]


def test_a_task_that_began_under_a_lock_outlives_its_connection(url, stores):
    first, _ = stores

    async def story():
        has_left = asyncio.Event()

        async def later():
            await has_left.wait()
            await first.save(step("later"))

        async with first.locked("key"):
            task = asyncio.create_task(later())
            cut_the_locks_holder(url)
        has_left.set()
        await task
        return await first.values(StepRecord, "id")

    assert asyncio.run(story()) == ["later"]


def test_writes_that_wait_for_another_clients_lock_are_refused_together(url, stores):
    first, _ = stores

    async def story():
        with psycopg.connect(url) as administrator:
            administrator.execute("LOCK TABLE steps IN EXCLUSIVE MODE")
            began = time.monotonic()
            writes = [first.save(step(str(number))) for number in range(10)]
            assert await first.find(StepRecord) == []
            # Each waiting its full time would take 25 s.
            assert time.monotonic() - began < 12
            for write in writes:
                with refused("store_unavailable"):
                    await write
        await first.save(step("afterwards"))
        return await first.values(StepRecord, "id")

    assert asyncio.run(story()) == ["afterwards"]


def test_a_store_works_through_pgbouncer_and_keeps_its_settings(url, tmp_path):
    (pooler := PgBouncer(tmp_path)).start()
    settings = ClusterSettings(database_url=url.replace(FRONT, f"{FRONT}:6432"), s3_url="s3://unused")

    async def story(store):
        await store.migrate()
        async with store.locked("budget"):
            await store.save(step("one"))
        with psycopg.connect(url) as other:
            other.execute("SELECT * FROM steps FOR UPDATE")
            # Without the session's lock_timeout, this would wait for ever.
            with refused("store_unavailable"):
                await store.save(step("one", "b"))
        assert [one.layer for one in await store.find(StepRecord)] == ["a"]

    try:
        with contextlib.closing(PostgresStore(settings)) as store:
            asyncio.run(story(store))
    finally:
        pooler.stop()
