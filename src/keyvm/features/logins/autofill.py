"""Signing an agent in: finding the login, getting permission, and filling in the browser's form."""

from dataclasses import replace

from keyvm.common.errors import KeyvmError
from keyvm.features.approvals.requests import Asker, Requests
from keyvm.features.approvals.verdicts import IN_USE
from keyvm.features.logins.catalog import Logins, origins_of
from keyvm.features.logins.values import code_of, new_password
from keyvm.models.logins import FillOutcome, FillRequest, LoginField, Values, origin_of
from keyvm.protocol.messages import Fields
from keyvm.store.consent_records import LoginRecord, RequestRecord
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop.browser import Browser


def _require_own_origin(url: str | None, origins: list[str]) -> None:
    """The guest checks the page itself. This check spares the person a request that could only fail."""
    try:
        is_own = not url or origin_of(url) in origins
    except ValueError:
        is_own = False
    if not is_own:
        raise KeyvmError(
            "conflict",
            f"This login is filled in only on {', '.join(origins)}.",
            reason="origin_mismatch",
            hint="Give the address of the site's own sign-in page.",
        )


def _require_values(login: LoginRecord, request: FillRequest) -> None:
    for field, is_saved in (("password", login.has_password), ("totp", login.has_totp)):
        if field in request.fields and not is_saved:
            raise KeyvmError(
                "conflict",
                f"This login has no {field}.",
                reason="field_not_saved",
                hint="Leave the field out, or ask the person to add it.",
            )


def _not_filled(asked: RequestRecord) -> FillOutcome:
    outcome = FillOutcome(filled=False, reason="waiting", request_id=asked.id, text=asked.text)
    if asked.state == "denied":
        outcome.reason = "denied"
    elif asked.decision == "create_account":
        outcome.reason = "create_account"
    return outcome


class Autofill:
    def __init__(self, logins: Logins, requests: Requests, browser: Browser) -> None:
        self._logins = logins
        self._requests = requests
        self._browser = browser

    async def _choose(self, asker: Asker, request: FillRequest) -> LoginRecord | None:
        found = await self._logins.find(asker.organization_id, asker.project_id, request.site)
        found = [one for one in found if request.account in (None, one.username)]
        if len(names := sorted({one.username for one in found})) > 1:
            raise KeyvmError(
                "conflict",
                f"{request.site} has several logins: {', '.join(names)}.",
                reason="account_required",
                hint="Name one in `account`.",
            )
        # The project's own login is preferred to the organization's.
        return min(found, key=lambda one: one.project_id is None, default=None)

    async def fill(
        self, asker: Asker, workspace: WorkspaceController, request: FillRequest, seconds: float
    ) -> FillOutcome:
        """Fill a login in, waiting up to `seconds` for a person. The workspace may sleep meanwhile."""
        login = await self._choose(asker, request)
        _require_own_origin(request.url, origins_of(login) if login else [request.site])
        if login and not (request.create_account and login.owner_id):
            _require_values(login, request)
            asked = await self._requests.ask_once(_request_to_use(asker, workspace, request, login), seconds)
        elif login:
            message = f"A login of {login.username} is saved already."
            hint = "Leave create_account out."
            raise KeyvmError("conflict", message, reason="login_exists", hint=hint)
        else:
            asked = await self._ask_without_login(asker, workspace, request, seconds)
            if asked.state == "allowed" and request.create_account and not asked.login_id:
                asked = await self._create(asker, request, asked)
        if asked.state != "allowed" or not asked.login_id:
            return _not_filled(asked)
        return await self._use(workspace, request, asked)

    async def _ask_without_login(
        self, asker: Asker, workspace: WorkspaceController, request: FillRequest, seconds: float
    ) -> RequestRecord:
        site = request.site
        account = request.account
        summary = f"Sign in to {site}{f' as {account}' if account else ''}, for which no login is saved"
        draft = asker.draft_in(
            workspace.record, "login", site, summary, username=account, fields=request.fields
        )
        if request.create_account:
            earlier = await self._requests.standing(draft, "action")
            if earlier and earlier.decision == "create_account" and earlier.username in (None, account):
                return earlier
            draft = replace(draft, action="create_account", summary=f"Create the account {account} at {site}")
        return await self._requests.ask_once(draft, seconds)

    async def _create(self, asker: Asker, request: FillRequest, asked: RequestRecord) -> RequestRecord:
        """Make a login. It is stored before it is typed, so that no account's password is lost."""
        login = LoginRecord(
            organization_id=asker.organization_id,
            project_id=asker.project_id,
            owner_id=None,
            created_by=asker.name,
            site=request.site,
            username=request.account or "",
        )
        async with self._logins.locked(asker.organization_id):
            login = await self._logins.prepare(login, Values(password=new_password()))
            return await self._requests.spend_on(asked, login)

    async def _use(
        self, workspace: WorkspaceController, request: FillRequest, asked: RequestRecord
    ) -> FillOutcome:
        login = await self._logins.get(asked.login_id or "", [asked.organization_id])
        _require_values(login, request)
        values = self._logins.values(login)

        async def give(field: LoginField) -> Fields:
            await self._requests.end_within(asked, IN_USE)
            if field == "passkey":
                return values.model_dump(mode="json", include={"passkeys"})
            if field == "totp" and values.totp:
                return {"value": code_of(values.totp)}
            return {"value": login.username if field == "username" else values.password}

        report = await self._browser.sign_in(workspace, request, origins_of(login), give)
        await self._logins.note_use(login, report.passkey)
        return FillOutcome(
            filled=True,
            request_id=asked.id,
            text=asked.text,
            login_id=login.id,
            username=login.username,
            url=report.url,
        )


def _request_to_use(
    asker: Asker, workspace: WorkspaceController, request: FillRequest, login: LoginRecord
) -> RequestRecord:
    summary = f"Sign in to {login.site} as {login.username}"
    which = {"login_id": login.id, "username": login.username}
    return asker.draft_in(workspace.record, "sign_in", login.site, summary, fields=request.fields, **which)
