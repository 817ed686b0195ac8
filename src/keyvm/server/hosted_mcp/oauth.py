"""The MCP SDK's authorization server, on keyvm's connectors."""

from urllib.parse import urlsplit

from mcp.server.auth import provider
from mcp.server.auth.routes import create_auth_routes, create_protected_resource_routes
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthClientInformationFull as Client
from mcp.shared.auth import OAuthToken
from pydantic import AnyUrl
from starlette.routing import Router

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.connectors import ACCESS_SECONDS, Asked, Pair
from keyvm.features.accounts.service import Accounts
from keyvm.server.api.identity import MCP_PATH

_SCOPES = ["workspaces"]
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# An editor's own scheme is fine. These would run or show something in the console's place.
_BROWSERS_SCHEMES = (
    "javascript",
    "data",
    "blob",
    "file",
    "filesystem",
    "about",
    "vbscript",
    "view-source",
    "ftp",
    "ws",
    "wss",
)
_LONGEST_NAME = 80


def _is_safe_redirect(uri: str) -> bool:
    parts = urlsplit(uri)
    is_plain = parts.scheme == "http" and parts.hostname not in _LOOPBACK
    return not (is_plain or parts.fragment or parts.username or parts.scheme in _BROWSERS_SCHEMES)


def _token(pair: Pair) -> OAuthToken:
    return OAuthToken(
        access_token=pair.access_token,
        refresh_token=pair.refresh_token,
        expires_in=ACCESS_SECONDS,
        scope=" ".join(_SCOPES),
    )


class _Provider(
    provider.OAuthAuthorizationServerProvider[
        provider.AuthorizationCode, provider.RefreshToken, provider.AccessToken
    ]
):
    def __init__(self, accounts: Accounts, origin: str) -> None:
        self._keys = accounts.keys
        self._connectors = accounts.connectors
        self._origin = origin

    def _with_secret(self, client: Client) -> Client:
        if client.token_endpoint_auth_method != "none":
            client.client_secret = self._connectors.secret_of(client.client_id)
        return client

    async def get_client(self, client_id: str) -> Client | None:
        record = await self._connectors.client(client_id)
        return self._with_secret(Client.model_validate(record.registration)) if record else None

    async def register_client(self, client_info: Client) -> None:
        if not client_info.redirect_uris or not all(
            _is_safe_redirect(str(one)) for one in client_info.redirect_uris
        ):
            raise provider.RegistrationError(
                "invalid_redirect_uri", "Use https, http on loopback, or your app's own scheme."
            )
        registration = client_info.model_dump(mode="json", exclude={"client_secret"})
        await self._connectors.register(self._with_secret(client_info).client_id, registration)

    async def authorize(self, client: Client, params: provider.AuthorizationParams) -> str:
        if params.resource and params.resource.rstrip("/").lower() not in (
            self._origin,
            self._origin + MCP_PATH,
        ):
            raise provider.AuthorizeError("invalid_target", f"The resource here is {self._origin}{MCP_PATH}.")
        name = (
            "".join(filter(str.isprintable, client.client_name or "")).strip()[:_LONGEST_NAME]
            or "Unnamed client"
        )
        asked = Asked(
            client.client_id,
            name,
            str(params.redirect_uri),
            params.redirect_uri_provided_explicitly,
            params.state,
            params.code_challenge,
        )
        return f"{self._origin}/console/connect#token={self._connectors.requests.issue(asked)}"

    async def load_authorization_code(
        self, client: Client, authorization_code: str
    ) -> provider.AuthorizationCode | None:
        if not (approved := self._connectors.codes.find(authorization_code)):
            return None
        return provider.AuthorizationCode(
            code=authorization_code,
            scopes=_SCOPES,
            expires_at=self._connectors.codes.expiry.timestamp(),
            client_id=approved.asked.client_id,
            code_challenge=approved.asked.code_challenge,
            redirect_uri=AnyUrl(approved.asked.redirect_uri),
            redirect_uri_provided_explicitly=approved.asked.names_redirect_uri,
        )

    async def exchange_authorization_code(
        self, client: Client, authorization_code: provider.AuthorizationCode
    ) -> OAuthToken:
        try:
            return _token(await self._connectors.connect(authorization_code.code))
        except KeyvmError as error:
            if error.retryable:
                raise
            raise provider.TokenError("invalid_grant", error.message) from None

    async def load_refresh_token(self, client: Client, refresh_token: str) -> provider.RefreshToken | None:
        key = self._connectors.refreshed_by(refresh_token)
        return (
            provider.RefreshToken(token=refresh_token, client_id=key.oauth_client_id or "", scopes=_SCOPES)
            if key
            else None
        )

    async def exchange_refresh_token(
        self, client: Client, refresh_token: provider.RefreshToken, scopes: list[str]
    ) -> OAuthToken:
        return _token(await self._connectors.renew(refresh_token.token))

    async def load_access_token(self, token: str) -> provider.AccessToken | None:
        key = self._connectors.accessed_by(token)
        return (
            provider.AccessToken(token=token, client_id=key.oauth_client_id or "", scopes=_SCOPES)
            if key
            else None
        )

    async def revoke_token(self, token: provider.AccessToken | provider.RefreshToken) -> None:
        if key := self._connectors.accessed_by(token.token) or self._connectors.refreshed_by(token.token):
            await self._keys.revoke(key)


def oauth_routes(accounts: Accounts, origin: str) -> Router:
    if origin.startswith("http:") and urlsplit(origin).hostname not in _LOOPBACK:
        raise KeyvmError("not_found", "OAuth needs HTTPS.", hint="Send a project key as the bearer token.")
    # This model keeps an issuer as it is written, without adding a slash at the end.
    settings = AuthSettings.model_validate(
        {"issuer_url": origin, "resource_server_url": origin + MCP_PATH, "validate_token_resource": False}
    )
    assert settings.resource_server_url
    routes = create_auth_routes(
        _Provider(accounts, origin),
        settings.issuer_url,
        client_registration_options=ClientRegistrationOptions(enabled=True, default_scopes=_SCOPES),
        revocation_options=RevocationOptions(enabled=True),
    )
    routes += create_protected_resource_routes(
        settings.resource_server_url, [settings.issuer_url], _SCOPES, "keyvm"
    )
    return Router(routes, redirect_slashes=False)
