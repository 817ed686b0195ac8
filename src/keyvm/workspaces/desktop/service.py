"""A workspace's desktop: its switch, actions on it, and views of it."""

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import cast

from keyvm.common.errors import KeyvmError
from keyvm.models.computer import (
    ActionsReply,
    ActionsRequest,
    ComputerUse,
    DesktopStatus,
    FrameHeader,
    StartRequest,
    Viewer,
)
from keyvm.protocol import helper_methods, methods
from keyvm.protocol.desktop import VIEWER_PORTS
from keyvm.protocol.frames import ProtocolError
from keyvm.protocol.link import LinkDownError, Stream, StreamClosedError
from keyvm.protocol.messages import AnyRequest, Message
from keyvm.resources.templates.catalog import Catalog
from keyvm.runtimes.connection import receive_answer
from keyvm.workspaces import refusals
from keyvm.workspaces.calls.access import ANSWER_SECONDS, Access
from keyvm.workspaces.calls.files import checked_image
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop import computer_use, helpers
from keyvm.workspaces.registry import Registry

MAX_VIEWS = 8


def _with_images(answer: Message) -> ActionsReply:
    data = io.BytesIO(answer.data)
    try:
        pictures = [*(one.get("image") for one in answer.fields["results"]), answer.fields.get("screenshot")]
        for picture in filter(None, pictures):
            picture["data"] = checked_image(data.read(picture["size"]), picture["format"])
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ProtocolError("results that are none") from error
    return ActionsReply.model_validate(answer.fields)


async def next_frame(stream: Stream, number: int) -> tuple[FrameHeader, bytes]:
    frame = await receive_answer(stream)
    header = FrameHeader.model_validate(frame.fields | {"seq": number, "bytes": len(frame.data)})
    return header, checked_image(frame.data, header.format)


class Desktop:
    def __init__(self, registry: Registry, catalog: Catalog, access: Access, calls: helpers.Helpers) -> None:
        self._helpers = calls
        self._registry = registry
        self._catalog = catalog
        self._access = access

    async def is_in_use(self, organization_id: str, project_id: str | None) -> bool:
        """Tell whether one of the project's workspaces, or a template, has its desktop switched on."""
        templates = (version.template for version in self._catalog.by_id.values())
        if any(one and one.computer_use and one.organization_id == organization_id for one in templates):
            return True
        return bool(project_id) and await self._registry.has_any(project_id=project_id, computer_use=True)

    def use_of(self, workspace: WorkspaceController) -> ComputerUse:
        return computer_use.of(workspace.record, self._catalog)

    def require_on(self, workspace: WorkspaceController) -> None:
        if not self.use_of(workspace).enabled:
            computer_use.require_available(workspace.record, self._catalog)
            raise computer_use.switched_off()

    async def switch(self, workspace: WorkspaceController, enabled: bool | None) -> ComputerUse:
        workspace.require_living()
        if enabled:
            computer_use.require_available(workspace.record, self._catalog)
        await workspace.update(lambda record: replace(record, computer_use=enabled))
        computer_use.end_views_if_off(workspace, self._catalog)
        return self.use_of(workspace)

    async def switch_template(self, organization_id: str, slug: str, enabled: bool) -> None:
        await self._catalog.set_computer_use(self._catalog.require_versions(organization_id, slug), enabled)
        for workspace in self._registry.loaded():
            computer_use.end_views_if_off(workspace, self._catalog)

    async def _status_after(self, workspace: WorkspaceController, request: AnyRequest) -> DesktopStatus:
        return await self._helpers.call(
            workspace, request, lambda answer: DesktopStatus.model_validate(answer.fields)
        )

    async def status(self, workspace: WorkspaceController) -> DesktopStatus:
        return await self._status_after(workspace, helper_methods.STATUS({"otherwise": {"running": False}}))

    async def start(self, workspace: WorkspaceController, size: StartRequest) -> DesktopStatus:
        request = helper_methods.START({"width": size.width, "height": size.height})
        return await self._status_after(workspace, request)

    async def stop(self, workspace: WorkspaceController) -> None:
        await self._access.send(workspace, methods.HELPERS_STOP({"helper": "desktop"}))

    async def act(self, workspace: WorkspaceController, request: ActionsRequest) -> ActionsReply:
        act = helper_methods.ACT(cast(helper_methods.Actions, request.model_dump(exclude_none=True)))
        return await self._helpers.call(workspace, act, _with_images, request.longest_seconds)

    async def open_viewer(self, workspace: WorkspaceController, interactive: bool) -> Viewer:
        request = helper_methods.OPEN_VIEWER({"interactive": interactive})
        await self._helpers.call(workspace, request, bool)
        return Viewer(port=VIEWER_PORTS[interactive], interactive=interactive)

    async def close_viewers(self, workspace: WorkspaceController) -> None:
        await self._helpers.call(workspace, helper_methods.CLOSE_VIEWERS({"otherwise": {}}), bool)

    @contextlib.asynccontextmanager
    async def view(self, workspace: WorkspaceController, request: AnyRequest) -> AsyncIterator[Stream]:
        """Yield a stream of frames or of VNC. The workspace stays awake inside the block."""
        try:
            async with (
                self._helpers.installer.providing(workspace, "desktop"),
                self._access.agent(workspace) as agent,
                agent.open_call(request) as stream,
            ):
                if len(workspace.activity.views) >= MAX_VIEWS:
                    message = f"The desktop has {MAX_VIEWS} views already."
                    raise KeyvmError("rate_limited", message, hint="Close one.", retryable=True)
                try:
                    with workspace.activity.views.add(stream):
                        async with asyncio.timeout(ANSWER_SECONDS):
                            await receive_answer(stream)
                        yield stream
                except StreamClosedError:
                    self.require_on(workspace)
                    raise helpers.crashed("desktop") from None
        except LinkDownError:
            raise refusals.not_running() from None
