"""Pages, as the workspace's own headless browser gets them."""

from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

from pydantic import Field

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Reply
from keyvm.models.browser import ContentRequest, PageContent, ScreenshotRequest, Visit
from keyvm.models.logins import FillRequest, LoginField, Passkey
from keyvm.protocol import helper_methods
from keyvm.protocol.frames import ProtocolError
from keyvm.protocol.messages import Fields, Message, Method, send
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.workspaces.calls.files import checked_image
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop import helpers

T = TypeVar("T")
_SIGNS_IN_SINCE = 2


class SignInReport(Reply):
    url: str | None = Field(None, max_length=8192)
    # This is the passkey that the page used or made.
    passkey: Passkey | None = None


def _with_notices(workspace: WorkspaceController, error: KeyvmError) -> KeyvmError:
    """Add the notices to a page's failure, since the browser takes a denied host for a missing one."""
    if error.reason in ("navigation_failed", "page_timeout") and (notices := workspace.notices.take()):
        error.details["hint"] = " ".join(notices)
    return error


class Browser:
    def __init__(self, calls: helpers.Helpers) -> None:
        self._helpers = calls

    async def _visit(
        self,
        workspace: WorkspaceController,
        method: Method[helper_methods.Visit],
        visit: Visit,
        read: Callable[[Message], T],
    ) -> T:
        request = method(cast(helper_methods.Visit, visit.model_dump()))
        try:
            return await self._helpers.call(workspace, request, read, visit.timeout_ms / 1000)
        except KeyvmError as error:
            raise _with_notices(workspace, error) from None

    async def screenshot(self, workspace: WorkspaceController, request: ScreenshotRequest) -> bytes:
        return await self._visit(
            workspace,
            helper_methods.SCREENSHOT,
            request,
            lambda answer: checked_image(answer.data, "png"),
        )

    async def content(self, workspace: WorkspaceController, request: ContentRequest) -> PageContent:
        return await self._visit(
            workspace,
            helper_methods.CONTENT,
            request,
            lambda answer: PageContent.model_validate(answer.fields),
        )

    async def sign_in(
        self,
        workspace: WorkspaceController,
        request: FillRequest,
        origins: list[str],
        give: Callable[[LoginField], Awaitable[Fields]],
    ) -> SignInReport:
        """Fill in a login. The guest asks for each value when it has a place, so no wrong page gets one."""
        fields = cast(helper_methods.SignIn, request.model_dump(exclude={"site", "account"}))
        fields["origins"] = origins

        async def converse(agent: AgentConnection) -> SignInReport:
            if agent.agent_version < _SIGNS_IN_SINCE:
                message = "This workspace's agent cannot fill in logins."
                hint = "Upgrade the workspace."
                raise KeyvmError("conflict", message, reason="host_feature_unavailable", hint=hint)
            async with agent.open_call(helper_methods.SIGN_IN(fields)) as stream:
                for field in request.fields:
                    if (await receive_answer(stream)).fields.get("wants") != field:
                        raise ProtocolError("a wish for a value that was not offered")
                    await send(stream, await give(field))
                report = SignInReport.model_validate((await receive_answer(stream)).fields)
            if report.passkey and "passkey" not in request.fields:
                raise ProtocolError("a passkey that was not asked for")
            return report

        try:
            return await self._helpers.talk(workspace, "browser", converse, request.timeout_ms / 1000)
        except KeyvmError as error:
            raise _with_notices(workspace, error) from None
