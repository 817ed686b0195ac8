"""Filling a login into a page. The daemon sends each value only when the page has a place for it."""

import asyncio
import contextlib
import time
from pathlib import Path

from keyvm.guest.helpers.calls import Channel
from keyvm.guest.helpers.desktop_tab import wrong_origin
from keyvm.guest.helpers.devtools import DevToolsError
from keyvm.guest.helpers.page import Page
from keyvm.protocol import helper_methods
from keyvm.protocol.messages import Fields, Message, RefusalError, receive, send

_STEP = Path(__file__).with_suffix(".js").read_text().strip().removesuffix(";")
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 0.75
_SETTLE_SECONDS = 10
_ENTER = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13}
_AUTHENTICATOR = {
    "protocol": "ctap2",
    "transport": "internal",
    **dict.fromkeys(("hasResidentKey", "hasUserVerification", "isUserVerified"), True),
}
# This maps our names for a passkey's fields to Chromium's.
_PASSKEY_NAMES = {
    "credential_id": "credentialId",
    "rp_id": "rpId",
    "private_key": "privateKey",
    "user_handle": "userHandle",
    "sign_count": "signCount",
}


class SignIn:
    def __init__(self, page: Page, request: helper_methods.SignIn, channel: Channel) -> None:
        self._page = page
        self._request = request
        self._channel = channel
        self._in_flight: set[str] = set()
        self._active_at = 0.0
        self._passkey: Fields | None = None

    def _observe(self, name: str, event: Fields) -> None:
        if name in ("WebAuthn.credentialAsserted", "WebAuthn.credentialAdded"):
            self._passkey = {ours: event["credential"].get(its) for ours, its in _PASSKEY_NAMES.items()}
        elif name == "Network.requestWillBeSent" and event.get("type") in ("Document", "Fetch", "XHR"):
            self._in_flight.add(event["requestId"])
        elif (
            name in ("Network.loadingFinished", "Network.loadingFailed")
            and event["requestId"] in self._in_flight
        ):
            self._in_flight.remove(event["requestId"])
            self._active_at = time.monotonic()

    async def _step(self, field: str, value: str | None = None) -> bool:
        """Tell whether the page has a place for the field, and fill in the value if one is given."""
        origins = self._request["origins"]
        selector = self._request["selectors"].get(field)
        step = {"origins": origins, "field": field, "selector": selector, "value": value}
        try:
            result = await self._page.run(_STEP, step | {"isNew": self._request["create_account"]})
        except DevToolsError:
            # A navigation has taken the world away.
            return False
        if "elsewhere" in result:
            raise wrong_origin(result["elsewhere"], origins)
        if "invalid" in result:
            message = f"{selector} {result['invalid']}."
            raise RefusalError("validation_failed", "invalid_selector", message, "Correct it.")
        return "found" in result

    async def _repeat(self, field: str, value: str | None = None) -> None:
        self._page.waits_for = f"it has no {'passkey button' if field == 'passkey' else field + ' field'}"
        while not await self._step(field, value):
            await asyncio.sleep(_POLL_SECONDS)

    async def _obtain(self, field: str) -> Fields:
        await self._repeat(field)
        await send(self._channel, {"wants": field})
        return (await receive(self._channel)).fields

    async def _press_enter(self) -> None:
        with contextlib.suppress(DevToolsError):
            await self._page.ask("Input.dispatchKeyEvent", type="keyDown", text="\r", **_ENTER)
            await self._page.ask("Input.dispatchKeyEvent", type="keyUp", **_ENTER)

    async def _settle(self) -> None:
        """Wait for the site's answer before the tab is left, with a limit, as some pages are never quiet."""
        self._page.waits_for = "its server has not answered the sign-in"
        began = self._active_at = time.monotonic()
        while time.monotonic() < began + _SETTLE_SECONDS and (
            self._in_flight or time.monotonic() < self._active_at + _QUIET_SECONDS
        ):
            await asyncio.sleep(_POLL_SECONDS)

    async def _use_passkey(self, authenticator: str) -> None:
        for passkey in (await self._obtain("passkey"))["passkeys"]:
            credential = {its: passkey[ours] for ours, its in _PASSKEY_NAMES.items()}
            await self._page.ask(
                "WebAuthn.addCredential",
                authenticatorId=authenticator,
                credential=credential | {"isResidentCredential": True},
            )
        await self._repeat("passkey", "")
        self._page.waits_for = "it has neither used a saved passkey nor made one"
        while not self._passkey:
            await asyncio.sleep(_POLL_SECONDS)

    async def _enter_all(self, authenticator: str) -> None:
        is_unsent = False
        for field in self._request["fields"]:
            # Many sites ask for one thing on each page.
            if is_unsent and self._request["submit"] and not await self._step(field):
                await self._press_enter()
            if is_unsent := field != "passkey":
                await self._repeat(field, (await self._obtain(field))["value"])
            else:
                await self._use_passkey(authenticator)
        if is_unsent and self._request["submit"]:
            await self._press_enter()

    async def run(self) -> Message:
        page = self._page
        authenticator = ""
        page.observer = self._observe
        if "passkey" in self._request["fields"]:
            # This comes before the page opens, which may offer passkeys only if there is an authenticator.
            await page.ask("WebAuthn.enable", enableUI=False)
            added = await page.ask("WebAuthn.addVirtualAuthenticator", options=_AUTHENTICATOR)
            authenticator = added["authenticatorId"]
        if self._request["url"]:
            await page.go(self._request["url"], 1280, 800)
            # The page's scripts may not be listening to the form yet.
            await page.wait_until_ready(None)
        await self._enter_all(authenticator)
        if self._request["submit"]:
            await self._settle()
        if authenticator:
            await page.ask("WebAuthn.disable")
        page.observer = None
        url = None
        with contextlib.suppress(DevToolsError):
            # A form that is sent with GET leaves its values in the query.
            url = await page.run("() => (origin + location.pathname).slice(0, 2048)", None)
        return Message({"url": url, "passkey": self._passkey})
