"""The MCP SDK's authorization server, on keyvm's connectors."""

import contextlib
from urllib.parse import urlencode, urlsplit

from mcp.server.auth import provider
from mcp.server.auth.handlers.authorize import AuthorizationHandler
from mcp.server.auth.routes import (
    AUTHORIZATION_PATH,
    build_metadata,
    cors_middleware,
    create_auth_routes,
    create_protected_resource_routes,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthClientInformationFull as Client
from mcp.shared.auth import OAuthToken
from pydantic import AnyUrl, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.connectors import ACCESS_SECONDS, Asked, Pair
from keyvm.features.accounts.service import Accounts
from keyvm.server.api.guard import OAUTH_PATHS
from keyvm.server.api.identity import MCP_PATH, MCP_SCOPE
from keyvm.server.hosted_mcp.client_documents import ClientDocuments, is_document_url

_SCOPES = [MCP_SCOPE]
# Clients ask for this to get a refresh token, which every connection has anyway.
_KNOWN_SCOPES = [*_SCOPES, "offline_access"]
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


def _without_loopback_port(uri: AnyUrl) -> object:
    parts = urlsplit(str(uri))
    is_loopback = parts.scheme == "http" and parts.hostname in _LOOPBACK and "@" not in parts.netloc
    return (parts.hostname, parts._replace(netloc="")) if is_loopback else uri


class _KnownClient(Client):
    def validate_redirect_uri(self, redirect_uri: AnyUrl | None) -> AnyUrl:
        """Allow any port on loopback, since a native client takes one that is free (RFC 8252, 7.3)."""
        registered = map(_without_loopback_port, self.redirect_uris or ())
        if redirect_uri and _without_loopback_port(redirect_uri) in registered:
            return redirect_uri
        return super().validate_redirect_uri(redirect_uri)


def _has_safe_redirects(client: Client) -> bool:
    return bool(client.redirect_uris) and all(
        _is_safe_redirect(str(one)) for one in client.redirect_uris or ()
    )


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
        self._documents = ClientDocuments()

    def _with_secret(self, client: Client) -> Client:
        if client.token_endpoint_auth_method != "none":
            client.client_secret = self._connectors.secret_of(client.client_id)
        return client

    async def get_client(self, client_id: str) -> Client | None:
        record = await self._connectors.client(client_id)
        if not record:
            return None
        scope = " ".join([*_KNOWN_SCOPES, record.registration.get("scope") or ""]).strip()
        return self._with_secret(_KnownClient.model_validate(record.registration | {"scope": scope}))

    async def read_document(self, client_id: str) -> bool:
        """Register a client from the document that its id names, and tell whether that is a usable one."""
        if document := await self._documents.fetch(client_id):
            usual = {
                "token_endpoint_auth_method": "none",
                "grant_types": ["authorization_code", "refresh_token"],
            }
            with contextlib.suppress(ValidationError):
                client = Client.model_validate(usual | document)
                if client.token_endpoint_auth_method == "none" and _has_safe_redirects(client):
                    # The name is the client's own claim, and the host is what has been checked.
                    client.client_name = f"{urlsplit(client_id).hostname}: {client.client_name or ''}"
                    await self.register_client(client)
                    return True
        return False

    async def register_client(self, client_info: Client) -> None:
        if not _has_safe_redirects(client_info):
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
            self._origin,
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
    server = _Provider(accounts, origin)
    registration = ClientRegistrationOptions(enabled=True, default_scopes=_SCOPES)
    revocation = RevocationOptions(enabled=True)
    metadata = build_metadata(settings.issuer_url, None, registration, revocation)
    description = metadata.model_dump(mode="json", exclude_none=True) | {
        "scopes_supported": _KNOWN_SCOPES,
        "client_id_metadata_document_supported": True,
        "authorization_response_iss_parameter_supported": True,
    }

    async def describe(_: Request) -> Response:
        return JSONResponse(description)

    async def authorize(request: Request) -> Response:
        # Only this route fetches a document, since its rate is limited.
        given = request.query_params if request.method == "GET" else await request.form()
        if is_document_url(client_id := str(given.get("client_id"))) and not await server.read_document(
            client_id
        ):
            why = "The client_id is not the public https URL of a public client's metadata document."
            return JSONResponse({"error": "invalid_request", "error_description": why}, 400)
        response = await AuthorizationHandler(server).handle(request)
        if (location := response.headers.get("location")) and "#" not in location:
            # This is an error on its way to the client, which checks who has sent it (RFC 9207).
            response.headers["location"] = f"{location}&{urlencode({'iss': origin})}"
        return response

    # The first route for a path is the one that answers.
    routes = [
        Route(OAUTH_PATHS[0], cors_middleware(describe, ["GET", "OPTIONS"]), methods=["GET", "OPTIONS"]),
        Route(AUTHORIZATION_PATH, authorize, methods=["GET", "POST"]),
        *create_auth_routes(server, settings.issuer_url, None, registration, revocation),
    ]
    routes += create_protected_resource_routes(
        settings.resource_server_url, [settings.issuer_url], _SCOPES, "keyvm"
    )
    return Router(routes, redirect_slashes=False)
