"""A daemon put together as one node of a cluster."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from functools import partial

from fastapi import FastAPI
from starlette.types import ASGIApp

from keyvm.common.errors import KeyvmError, invalid_setting
from keyvm.common.home import cache_folder
from keyvm.common.listing import list_paths
from keyvm.features.billing.ledger import Ledger
from keyvm.features.billing.plans import Plans
from keyvm.features.billing.storage import StorageMeter
from keyvm.features.file_first.revisions import Revisions
from keyvm.features.ports.server import PortServer
from keyvm.resources.secrets.vault import Vault
from keyvm.runtimes import abilities
from keyvm.runtimes.contract import MachineError
from keyvm.runtimes.host.files import write_atomically
from keyvm.runtimes.host.listeners import bind
from keyvm.server.assembly import Assembly
from keyvm.server.cluster.backend import NodeBackend
from keyvm.server.cluster.database.members import LostError, Members
from keyvm.server.cluster.database.placements import Placements
from keyvm.server.cluster.database.postgres import AUTHORITY, NodeStore
from keyvm.server.cluster.database.replication import Replicator
from keyvm.server.cluster.database.tables import Node
from keyvm.server.cluster.hardware import hardware_of
from keyvm.server.cluster.maintenance import Maintenance
from keyvm.server.cluster.meter import BucketMeter
from keyvm.server.cluster.network.peers import Peers
from keyvm.server.cluster.network.ports import NodePortServer
from keyvm.server.cluster.network.router import Router
from keyvm.server.cluster.nomad import Nomad
from keyvm.server.cluster.ownership import handover
from keyvm.server.cluster.ownership.admission import NodeAdmission
from keyvm.server.cluster.ownership.evacuation import Evacuator
from keyvm.server.cluster.ownership.isolation import Isolation
from keyvm.server.cluster.ownership.registry import NodeRegistry
from keyvm.server.cluster.parts import OwnedWorkspace, Parts
from keyvm.server.cluster.settings import load_node_settings
from keyvm.server.cluster.storage import volumes
from keyvm.server.cluster.storage.bucket import Bucket, BucketBlobs
from keyvm.server.cluster.storage.cache import Cache
from keyvm.server.cluster.storage.images import Images
from keyvm.server.cluster.upkeep import Upkeep, repeat
from keyvm.server.listeners import Listeners
from keyvm.store.database import Store
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces.assembly import Deployment, Workspaces
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import MachineWoke

_log = logging.getLogger(__name__)


class NodeAssembly(Assembly):
    is_alone = False

    async def _connect(self) -> Parts:
        stack = self.stack
        home = self.home
        settings = await asyncio.to_thread(load_node_settings)
        if home.database.exists():
            raise invalid_setting(
                f"{home.root} is a single host's home.", "Give the node its own KEYVM_HOME."
            )
        nomad = await stack.enter_async_context(contextlib.aclosing(await asyncio.to_thread(Nomad, settings)))
        node_id = await nomad.own_node_id()
        self.vault = vault = Vault(settings.secrets_key_file)
        await vault.load()
        store = stack.enter_context(contextlib.closing(NodeStore(settings, node_id, self.events)))
        sealed = await store.require_cluster()
        try:
            await asyncio.to_thread(write_atomically, home.authority, vault.open(sealed, AUTHORITY))
        except KeyvmError:
            hint = "Copy the secrets.key of the home that the cluster was made of."
            raise invalid_setting("KEYVM_SECRETS_KEY_FILE is not this cluster's key.", hint) from None
        home.node_mark.touch()
        async with store.locked("migrations"):
            await store.migrate()
        runtime = (await self.runtimes.choose(_log.info)).runtime
        abilities.require(runtime.name, "movable_home")
        name, is_open = await nomad.node(node_id)
        me = Node(node_id, name, settings.node_address, await hardware_of(runtime, settings), is_open)
        members = stack.enter_context(contextlib.closing(Members(settings, me)))
        bucket = Bucket(settings.s3_url)
        images = Images(bucket, self.runtimes.images_folder, cache_folder())
        peers = Peers(members, bytes.fromhex(await vault.digest("nodes")), home.root)
        return Parts(
            home, settings, store, members, Placements(store), bucket, images, nomad, peers, self.events
        )

    async def start(self, plans: Plans, listeners: Listeners) -> None:
        self._parts = parts = await self._connect()
        replicator = Replicator(parts)
        self._listener = self.stack.enter_context(bind(parts.settings.node_address, "KEYVM_NODE_ADDRESS"))
        admission = NodeAdmission(self.settings, parts)
        await replicator.mark()
        blobs = BucketBlobs(self.home.blobs, parts.bucket)
        deployment = Deployment(
            blobs,
            admission,
            NodeBackend(parts),
            volumes.NodeVolumeLocator(parts),
            partial(NodeRegistry, parts),
            # A spare would hold an allocation of Nomad's, and the next new key may go to another node.
            keeps_a_spare=False,
        )
        await self.load(parts.store, deployment, plans, listeners)
        self.stack.push_async_callback(parts.tasks.cancel)
        self.stack.push_async_callback(self.supervisor.close)
        parts.services = self.services
        registry = parts.workspaces.registry
        assert isinstance(registry, NodeRegistry)
        self._registry = registry
        self._evacuator = Evacuator(parts, registry)
        self._isolation = Isolation(parts)
        self._ports = NodePortServer(parts)
        self.events.subscribe(MachineWoke, lambda event: self._note_awake(event.workspace))
        replicator.begin()
        await parts.members.join()
        self._renewals = self.supervisor.start("lease", self._isolation.keep_lease)
        self.supervisor.start("isolation", self._isolation.keep_watch)
        await self._end_others_machines()
        await replicator.catch_up()
        await (upkeep := Upkeep(parts, registry, admission)).acquire_assigned()
        await self.start_loops()
        beat = parts.members.beat_seconds
        slow = parts.settings.release_after_seconds
        quick_jobs = (
            upkeep.watch_others,
            upkeep.acquire_assigned,
            upkeep.tend_workspaces,
            upkeep.tend_volumes,
        )
        for each_beat in (replicator.catch_up, parts.refresh_me, *quick_jobs):
            self.supervisor.start("cluster", partial(repeat, parts, each_beat, beat))
        maintenance = Maintenance(parts, self._evacuator)
        for now_and_then in (maintenance.run, maintenance.sweep_bucket, Cache(parts).sweep):
            self.supervisor.start("cluster", partial(repeat, parts, now_and_then, slow))

    def _note_awake(self, workspace: WorkspaceController) -> None:
        if owned := self._parts.owned.get(workspace.id):
            owned.has_run_since = True
        volumes.note_awake(self._parts, workspace)

    async def _end_others_machines(self) -> None:
        """Kill the machines that ran on without a daemon after the cluster had given this node up."""
        ours = {one.id for one in await self._parts.placements.ours() if one.last_node == self._parts.me}
        for folder in {one.parent for one in await list_paths(self.home.machines, "*/*.pid")}:
            if folder.name not in ours:
                record = await self._parts.store.find_one(WorkspaceRecord, id=folder.name)
                runtime = (
                    self.runtimes.named(record.runtime) if record else self.runtimes.able_to_remove(folder)
                )
                if machine := await runtime.adopt(folder):
                    await machine.kill()

    async def internal_secret(self) -> bytes:
        """Derive the same secret on every node, so that each accepts the others' internal keys."""
        return bytes.fromhex(await self.vault.digest("lent keys"))

    def at_work_elsewhere(self, organization_id: str) -> int:
        return self._parts.members.at_work_elsewhere(organization_id)

    def storage_meter(
        self, store: Store, ledger: Ledger, core: Workspaces, revisions: Revisions
    ) -> StorageMeter:
        return BucketMeter(self._parts, ledger, core.volumes)

    async def front(self, app: FastAPI) -> ASGIApp:
        router = Router(app, self._parts.members, self._parts.peers, self._registry)
        await self.stack.enter_async_context(self._parts.peers.serving(self._listener))
        return router

    def port_server(self) -> PortServer:
        return self._ports

    async def _move_off(self, owned: OwnedWorkspace) -> None:
        try:
            await self._evacuator.evacuate(owned)
            if owned.workspace.state == "deleted":
                await handover.erase_deleted(self._parts, owned)
        except (KeyvmError, MachineError, OSError) as error:
            fields = {"workspace_id": owned.workspace.id}
            _log.error("a workspace stays on this host's disk: %s", error, extra={"fields": fields})

    async def stop(self) -> None:
        """Hand this node's workspaces to the other nodes, and leave the cluster."""
        parts = self._parts
        if self._isolation.is_given_up:
            hint = "Start it again. Nomad does that by itself."
            raise KeyvmError("conflict", "The cluster has given this node up.", reason="node_lost", hint=hint)
        parts.is_stopping = True
        parts.members.me = replace(parts.members.me, is_open=False)
        with contextlib.suppress(LostError):
            await parts.members.renew()
        await parts.workspaces.shutdown.stop_scratch_work()
        await asyncio.gather(*map(self._move_off, list(parts.owned.values())))
        with contextlib.suppress(KeyvmError):
            for owned in list(parts.volumes.values()):
                await volumes.release_if_unused(parts, owned)
        self._renewals.cancel()
        with contextlib.suppress(KeyvmError):
            await parts.members.leave()
