"""Making a cluster of a single host's home. The home stays whole."""

import asyncio
import contextlib
from collections.abc import Callable

import filelock
import sqlalchemy as sa

from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home, cache_folder
from keyvm.common.settings import DaemonSettings, load_daemon_settings
from keyvm.features.backup.capture import images_needed
from keyvm.features.billing.plans import load_plans
from keyvm.runtimes.host import usage
from keyvm.server.assembly import Assembly
from keyvm.server.cluster.database import tables as cluster
from keyvm.server.cluster.database.postgres import AUTHORITY, PostgresStore
from keyvm.server.cluster.database.tables import Placement
from keyvm.server.cluster.hardware import hardware_of
from keyvm.server.cluster.settings import ClusterSettings, load_cluster_settings
from keyvm.server.cluster.storage import layout
from keyvm.server.cluster.storage.bucket import Bucket, BucketBlobs
from keyvm.server.cluster.storage.chunks import Manifest
from keyvm.server.cluster.storage.images import Images
from keyvm.server.listeners import open_listeners
from keyvm.store import tables
from keyvm.store.records import TemplateVersionRecord, VolumeRecord, WorkspaceRecord, now
from keyvm.store.sqlite import SqliteStore

_ROWS_AT_ONCE = 1000


class _Uploads:
    def __init__(self, source: Assembly, settings: ClusterSettings) -> None:
        self._services = source.services
        self._settings = settings
        self._bucket = Bucket(settings.s3_url)
        self._home = source.home
        self._images = Images(self._bucket, source.runtimes.images_folder, cache_folder())

    async def shared(self, bases: list[str]) -> None:
        """Upload images, blobs and logs. The first write tests the bucket, even for an empty home."""
        await asyncio.to_thread(self._bucket.put, "cluster", f"{cluster.FORMAT}\n".encode())
        await self._images.publish(bases)
        blobs = {path.name: path for path in self._services.workspaces.blobs.all()}
        await asyncio.to_thread(BucketBlobs(self._home.blobs, self._bucket).keep, blobs)
        for log in self._home.build_logs.glob("*"):
            await asyncio.to_thread(self._bucket.put, f"build-logs/{log.name}", log)

    async def workspace(self, record: WorkspaceRecord) -> Placement:
        workspace = self._services.workspaces.registry.peek(record)
        staging = self._services.backups.staging
        placement = Placement(id=record.id, kind="workspace")
        if workspace.is_file_first:
            placement.stored_bytes = await self._services.revisions.size(workspace)
        async with staging.stage() as stage:
            if folders := (await staging.capture(workspace, stage)).folders:
                await self._images.publish(images_needed(record, folders.values()))
                changes, _ = await asyncio.to_thread(
                    lambda: layout.upload_folders(
                        self._bucket, placement, folders, Manifest(), applied=record.applied
                    )
                )
                hardware = await hardware_of(workspace.runtime, self._settings)
                vars(placement).update(changes, hardware=hardware, state_as_of=now())
        return placement

    async def volume(self, record: VolumeRecord) -> Placement:
        placement = Placement(id=record.id, kind="volume", state_as_of=now())
        async with self._services.backups.staging.stage() as stage:
            await usage.pack(
                self._services.workspaces.volumes.files_of(record), stage / layout.VOLUME_ARCHIVE
            )
            folders = {layout.VOLUME_TREE: stage}
            changes, _ = await asyncio.to_thread(
                layout.upload_folders, self._bucket, placement, folders, Manifest()
            )
        vars(placement).update(changes)
        return placement


def _copy_rows(home: Home, placements: list[Placement], authority: str, target: sa.Connection) -> None:
    """Copy all rows in one transaction, so that a failed migration can simply be run again."""
    cluster.metadata.create_all(target)
    target.execute(cluster.cluster.insert(), {"format": cluster.FORMAT, "authority": authority})
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(home.database)), poolclass=sa.NullPool)
    with engine.connect() as source:
        for table in tables.metadata.sorted_tables:
            for rows in source.execute(table.select()).mappings().partitions(_ROWS_AT_ONCE):
                target.execute(table.insert(), list(map(dict, rows)))
    if placements:
        target.execute(cluster.placements.insert(), list(map(vars, placements)))


async def _migrate(home: Home, report: Callable[[str], object]) -> list[Placement]:
    settings = load_cluster_settings()
    own = load_daemon_settings()
    async with contextlib.AsyncExitStack() as stack:
        target = stack.enter_context(contextlib.closing(PostgresStore(settings)))
        await target.require_byte_order()
        if await target.sealed_authority():
            hint = "Use an empty database, or bring single workspaces with `keyvm export` and `keyvm import`."
            raise KeyvmError(
                "conflict", "The database has a cluster already.", reason="cluster_exists", hint=hint
            )
        await target.migrate()
        source = Assembly(stack, home, own, lambda: None)
        plans = load_plans(own.plans_file or home.plans)
        store = stack.enter_context(contextlib.closing(SqliteStore(home.database)))
        await source.recover(store, plans, open_listeners(home, DaemonSettings.model_construct(), False))
        await source.stop()
        uploads = _Uploads(source, settings)
        placements = []
        await uploads.shared(await store.values(TemplateVersionRecord, "base"))
        for record in await store.find(WorkspaceRecord, deleted_at=None):
            report(f"Uploading the workspace {record.key}")
            placements.append(await uploads.workspace(record))
        for volume in await store.find(VolumeRecord, deleted_at=None):
            report(f"Uploading the volume {volume.name}")
            placements.append(await uploads.volume(volume))
        authority = await source.vault.seal(home.authority.read_text(), AUTHORITY)
        await target.transact(lambda connection: _copy_rows(home, placements, authority, connection))
        return placements


def migrate(home: Home, report: Callable[[str], object]) -> list[Placement]:
    """Copy the home into a cluster. A missing home gives an empty cluster, and gets its two keys."""
    home.create()
    try:
        lock = filelock.FileLock(home.daemon_lock).acquire(timeout=2)
    except filelock.Timeout:
        raise KeyvmError(
            "conflict", f"A daemon is serving {home.root}.", hint="Run `keyvm stop` first."
        ) from None
    with lock:
        return asyncio.run(_migrate(home, report))
