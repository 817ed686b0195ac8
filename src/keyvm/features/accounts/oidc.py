"""Signing in with the operator's OpenID provider, through Authlib."""

import contextlib
import hmac
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from keyvm.common.errors import KeyvmError
from keyvm.common.settings import DaemonSettings
from keyvm.features.accounts.credentials import dead_link
from keyvm.features.accounts.tickets import Tickets
from keyvm.models.teams import Email, OidcFinish, OidcStart

_log = logging.getLogger(__name__)


class Identity(NamedTuple):
    id: str
    # This is None unless the provider has verified the address.
    email: str | None
    name: str | None


@contextlib.contextmanager
def _asking_the_provider() -> Iterator[None]:
    """Turn any failure into a refusal. A failure may quote a token, so log only its type."""
    try:
        yield
    except Exception as error:
        _log.warning("OpenID sign-in failed: %s %s", type(error).__name__, getattr(error, "error", ""))
        hint = "Try again. The operator finds the cause in the daemon's log."
        raise KeyvmError(
            "unauthenticated", "The provider did not sign you in.", reason="oidc_failed", hint=hint
        ) from None


class Oidc:
    def __init__(self, settings: DaemonSettings) -> None:
        from authlib.integrations.starlette_client import OAuth

        assert settings.oidc_issuer
        self.name = settings.oidc_name
        self._issuer = settings.oidc_issuer
        self._domains = settings.oidc_domains.lower().replace(",", " ").split()
        self._pending = Tickets[dict[str, Any]](minutes=10)
        self._client: Any = OAuth().register(
            "provider",
            client_id=settings.oidc_client_id,
            client_secret=settings.oidc_client_secret and settings.oidc_client_secret.get_secret_value(),
            server_metadata_url=f"{self._issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"scope": "openid email profile", "code_challenge_method": "S256", "timeout": 10},
        )

    async def start(self, redirect_uri: str) -> OidcStart:
        with _asking_the_provider():
            begun = await self._client.create_authorization_url(redirect_uri)
        return OidcStart(url=begun["url"], token=self._pending.issue(begun | {"redirect_uri": redirect_uri}))

    async def finish(self, request: OidcFinish) -> Identity:
        """Finish a sign-in. The request's token proves that the same browser began it."""
        begun = self._pending.redeem(request.token)
        if not hmac.compare_digest(begun["state"].encode(), request.state.encode()):
            raise dead_link()
        with _asking_the_provider():
            tokens = await self._client.fetch_access_token(
                begun["redirect_uri"], code=request.code, code_verifier=begun["code_verifier"]
            )
            claims = await self._client.parse_id_token(tokens, begun["nonce"])
            if not {"email", "email_verified"} <= claims.keys():
                more = await self._user_info(tokens, claims["sub"])
                # An address and the word that it is verified must come from the same answer.
                if "email" in more and more["email"] != claims.get("email"):
                    claims = {"iss": claims["iss"], "sub": claims["sub"]}
                claims = more | claims if "email" in more else claims
            email = TypeAdapter(Email).validate_python(claims["email"]) if self._vouches(claims) else None
            return Identity(
                f"{claims['iss']} {claims['sub']}", email, str(claims.get("name", ""))[:100] or None
            )

    async def _user_info(self, tokens: dict[str, Any], subject: str) -> dict[str, Any]:
        """Ask for the claims that some providers, such as Okta and Authelia, leave out of the ID token."""
        if "userinfo_endpoint" not in await self._client.load_server_metadata():
            return {}
        claims = dict(await self._client.userinfo(token=tokens))
        if claims["sub"] != subject:
            raise ValueError("the provider has described another person")
        return claims

    def _vouches(self, claims: dict[str, Any]) -> bool:
        """Tell whether the address is the person's own. Entra ID never sends email_verified."""
        if not claims.get("email"):
            return False
        for name in ("email_verified", "xms_edov"):
            if name in claims:
                return claims[name] in (True, "true", "1")
        return str(claims["email"]).rpartition("@")[2].lower() in self._domains
