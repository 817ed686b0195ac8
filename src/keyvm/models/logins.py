"""Saved logins. `Revealed` is the only reply that contains their values."""

import ipaddress
from datetime import datetime
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from keyvm.models.base import Binary, Id, Reply, Request, printable
from keyvm.models.browser import Address, Selector
from keyvm.models.egress import normal_domain
from keyvm.models.teams import ApiKey

LoginField = Literal["username", "password", "totp", "passkey"]
Scope = Literal["agents", "project"]
MAX_PASSKEYS = 10
_DEFAULT_PORTS = {"http": 80, "https": 443}


def origin_of(text: str) -> str:
    """Return a site's origin as browsers write it, with https by default, or raise ValueError."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"https://{text.strip()}")
        # A browser ends the host at a backslash, and a name before an @ is there to mislead.
        if set(parts.netloc) & set("@\\%"):
            raise ValueError
        try:
            address = ipaddress.ip_address(parts.hostname or "")
            host = f"[{address}]" if address.version == 6 else str(address)
        except ValueError:
            host = normal_domain(parts.hostname or "")
        port = "" if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{parts.port}"
    except (ValueError, KeyError):
        raise ValueError("write a site such as https://example.com") from None
    return f"{parts.scheme}://{host}{port}"


Origin = Annotated[str, Field(max_length=2048), AfterValidator(origin_of)]
Username = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=256), AfterValidator(printable)
]
_Password = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(printable)]


class Totp(Request):
    secret: str = Field(min_length=1, max_length=1024, repr=False, description="Base32, or an otpauth: URI")
    digits: int = Field(6, ge=6, le=8)
    period: int = Field(30, ge=10, le=300)
    algorithm: Literal["SHA1", "SHA256", "SHA512"] = "SHA1"


class Passkey(Request):
    credential_id: Annotated[Binary, Field(min_length=1, max_length=1023)]
    rp_id: Annotated[str, Field(max_length=300), AfterValidator(normal_domain)]
    private_key: Annotated[Binary, Field(min_length=1, max_length=4096)] = Field(
        repr=False, description="PKCS #8"
    )
    user_handle: Annotated[Binary, Field(min_length=1, max_length=64)]
    sign_count: int = Field(0, ge=0, lt=1 << 31)


class Values(Request):
    password: _Password | None = Field(None, repr=False)
    totp: Totp | None = None
    passkeys: list[Passkey] = Field([], max_length=MAX_PASSKEYS)


class Credential(Values):
    username: Username
    scope: Scope = Field("project", description="`agents` is every project of the organization")

    @model_validator(mode="after")
    def _can_sign_in(self) -> Self:
        if not (self.password or self.totp or self.passkeys):
            raise ValueError("give a password, a totp or a passkey")
        return self


class NewLogin(Credential):
    site: Origin
    related_origins: list[Origin] = Field([], max_length=10, description="Where else it may be filled in")
    scope: Scope = "agents"
    project_id: Id | None = Field(None, description="The project, for the scope `project`")
    organization_id: Id | None = None


class LoginChange(Values):
    """Only the fields that are given change. A null password or totp removes it."""

    site: Origin | None = None
    username: Username | None = None
    related_origins: Annotated[list[Origin], Field(max_length=10)] | None = None
    scope: Scope | None = None
    project_id: Id | None = None


class Creator(Reply):
    kind: Literal["user", "agent"]
    name: str


class SiteLogin(Reply):
    id: str
    organization_id: str
    owner_user_id: str | None = Field(description="Null if an agent made it")
    scope: Scope
    scope_id: str
    site: str
    related_origins: list[str]
    username: str
    has_password: bool
    has_totp: bool
    passkey_count: int
    created_by: Creator
    is_taken_over: bool = Field(False, description="Its owner left, so nobody can reveal or change it")
    version: int
    created_at: datetime
    updated_at: datetime
    last_used_at: datetime | None


class MemberCredentials(Reply):
    """What ends when a member is removed, unless it is taken over."""

    api_keys: list[ApiKey]
    logins: list[SiteLogin]


class Revealed(Values):
    username: str


class EntryRequest(Request):
    site: Origin
    username: Username | None = None
    ttl_seconds: int = Field(900, ge=1, le=3600)


class EntryPreview(Reply):
    site: str
    username: str | None
    requested_by: str
    project_id: str
    project_name: str
    expires_at: datetime


class EntrySubmission(Request):
    token: str = Field(min_length=1, max_length=256, repr=False)
    credential: Credential


class FillRequest(Request):
    site: Origin
    fields: list[LoginField] = Field(["username", "password"], min_length=1, max_length=3)
    account: Username | None = Field(None, description="The username, if the site has several logins")
    url: Address | None = Field(None, description="For the headless browser. Without it, the desktop's page")
    selectors: dict[LoginField, Selector] = Field({}, description="For a passkey, the button to press")
    submit: bool = True
    create_account: bool = False
    timeout_ms: int = Field(30_000, ge=1, le=120_000)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        problems = {
            "name each field once": len(set(self.fields)) < len(self.fields),
            "selectors go with the fields": not self.selectors.keys() <= set(self.fields),
            "a passkey comes last, and with the username alone": "passkey" in self.fields
            and self.fields not in (["passkey"], ["username", "passkey"]),
            "create_account needs the new username in account": self.create_account and not self.account,
            "a new account has no totp": self.create_account and "totp" in self.fields,
            "submit can be false only on the desktop, and not for a passkey": not self.submit
            and (self.url or "passkey" in self.fields),
        }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise ValueError("; ".join(found))
        return self


class FillOutcome(Reply):
    filled: bool
    reason: Literal["waiting", "denied", "create_account"] | None = Field(
        None, description="The reason, if not"
    )
    request_id: str | None = None
    text: str | None = Field(None, description="What the person added")
    login_id: str | None = None
    username: str | None = None
    url: str | None = Field(None, description="Where the page is afterwards, without its query")
