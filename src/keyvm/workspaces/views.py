"""Records as /v1 shows them."""

import os
from datetime import timedelta

from keyvm.common.version import VERSION
from keyvm.models.accounts import DaemonStatus
from keyvm.models.computer import ComputerUse
from keyvm.models.egress import EgressPolicy
from keyvm.models.policies import IdleView, PolicyView
from keyvm.models.sizes import MemoryView
from keyvm.models.workspaces import (
    Failure,
    Idle,
    Operation,
    Origin,
    Startup,
    SuspendRequest,
    TemplateRef,
    WorkspaceView,
)
from keyvm.runtimes.abilities import PROFILES
from keyvm.runtimes.choice import Runtimes
from keyvm.store.records import WorkspaceRecord, now
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.mounts import mounts_of
from keyvm.workspaces.config.shapes import Size
from keyvm.workspaces.controller import Snapshot, WorkspaceController
from keyvm.workspaces.machine.sizing import upgrade_target
from keyvm.workspaces.monitors.expiry import Expiry
from keyvm.workspaces.monitors.idle import seconds_to_suspend
from keyvm.workspaces.operations.handle import OperationHandle


def operation_view(operation: OperationHandle | None) -> Operation | None:
    return Operation.model_validate(operation.record, from_attributes=True) if operation else None


def _suspend_request(record: WorkspaceRecord) -> SuspendRequest | None:
    if not record.suspend_requested_at or record.suspend_after_seconds is None:
        return None
    return SuspendRequest(
        requested_at=record.suspend_requested_at,
        after_seconds=record.suspend_after_seconds,
        not_before=record.suspend_requested_at + timedelta(seconds=record.suspend_after_seconds),
    )


def idle_view(workspace: WorkspaceController) -> IdleView:
    record = workspace.record
    delay = seconds_to_suspend(workspace)
    mode, _, seconds = record.idle_policy.partition(":")
    return IdleView(
        observed_state=workspace.state,
        residency=workspace.residency if workspace.state == "running" else None,
        idle_since=None if workspace.activity.calls else record.last_used_at,
        last_tool_at=workspace.activity.last_call_at,
        keepalive_until=record.keepalive_until if workspace.kept_alive_seconds > 0 else None,
        suspend_at=None if delay is None else now() + timedelta(seconds=max(0, delay)),
        suspend_request=_suspend_request(record),
        policy=PolicyView(mode=mode, idle_minutes=int(seconds) / 60 if seconds else None),
    )


def _origin(record: WorkspaceRecord) -> Origin | None:
    if record.purpose == "template_test":
        return Origin(kind="template_version")
    return Origin(kind="fork", workspace_id=record.forked_from) if record.forked_from else None


def workspace_view(
    workspace: WorkspaceController,
    snapshot: Snapshot,
    expiry: Expiry,
    computer_use: ComputerUse,
    egress: EgressPolicy,
    organization_id: str,
    endpoint: str,
) -> WorkspaceView:
    """Return a workspace's view. In a cluster, the snapshot may come from the node that owns it."""
    record = snapshot.record
    size = Size.of(record)
    upgrade = upgrade_target(workspace)
    profile = PROFILES.get(record.runtime)
    is_session = record.lifetime == "session"
    active = next((Operation.model_validate(one, from_attributes=True) for one in snapshot.operations), None)
    is_queued = active and active.state == "capacity_pending"
    return WorkspaceView(
        id=record.id,
        organization_id=organization_id,
        project_id=record.project_id,
        workspace_key=record.key,
        labels=record.labels,
        observed_state=snapshot.state,
        desired_state=record.desired_state,
        residency=snapshot.residency if snapshot.state == "running" and not workspace.is_file_first else None,
        mode=record.mode,
        purpose=record.purpose,
        tree_revision=record.tree_revision if workspace.is_file_first else None,
        template=TemplateRef(
            slug=record.template, **{"version": None if record.image else 1} | record.template_version
        ),
        startup=Startup.model_validate(record.startup) if record.startup else None,
        volumes=attachments.volume_views(record),
        image=record.image,
        mounts=mounts_of(record),
        egress=egress,
        default_cwd=record.defaults["cwd"],
        runtime=record.runtime if profile else None,
        isolation=profile.isolation if profile else None,
        computer_use=computer_use,
        cell_endpoint=endpoint,
        ownership_epoch=record.epoch,
        active_operation=active,
        pending_reason="host_capacity" if is_queued else None,
        caps=size.caps,
        memory=MemoryView(
            allocation_mode=size.caps.allocation_mode,
            promised_mib=size.memory_mib,
            held_mib=size.least_mib,
            plugged_mib=record.applied.get("memory_mib", 0),
        ),
        lifetime=record.lifetime,
        idle=None
        if is_session
        else Idle(policy=record.idle_policy, suspend_request=_suspend_request(record)),
        idle_timeout_seconds=expiry.session_seconds(record) if is_session else None,
        ended_reason=record.ended_reason,
        retention=expiry.retention_of(record),
        upgrade_available=upgrade,
        upgrade_pending=upgrade if record.upgrade_pending else None,
        origin=_origin(record),
        forked_from_workspace_id=record.forked_from,
        failure=Failure.model_validate(record.failure) if record.failure else None,
        created_at=record.created_at,
        updated_at=record.updated_at,
        deleted_at=record.deleted_at,
    )


def daemon_view(runtimes: Runtimes, url: str) -> DaemonStatus:
    choice = runtimes.choice
    name = choice.runtime.name if choice else runtimes.wanted
    return DaemonStatus(
        pid=os.getpid(),
        url=url,
        version=VERSION,
        runtime=name,
        isolation=PROFILES[name].isolation if name in PROFILES else None,
        accelerator=choice.accelerator.name if choice else None,
        accelerator_reason=choice.accelerator.reason
        if choice
        else "No workspace has been made since it started.",
    )
