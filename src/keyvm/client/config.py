"""The client's settings: which daemon it talks to, and how."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict, Unpack

import httpx

from keyvm.client.environment import Environment, invalid_configuration

_API_KEY = re.compile(r"sfk_[a-z2-7]{16}_[A-Za-z0-9]+")


class Overrides(TypedDict, total=False):
    api_url: str | None
    api_key: str | None
    agent_label: str
    wake: bool
    wake_timeout: float
    keepalive: bool


@dataclass(frozen=True)
class ClientConfig:
    """With no `api_url`, the client uses the local daemon, and starts it with `daemon_env` when needed."""

    api_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    agent_label: str = "python"
    wake: bool = True
    wake_timeout: float = 120
    keepalive: bool = True
    # Whether a model chooses the calls. It may then bind only secrets that its key or `given_template` names.
    is_agent: bool = False
    given_template: str | None = None
    # A model may use a sandbox of the shell server only if that is this key.
    given_key: str | None = None
    daemon_env: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_env(
        cls, env: Mapping[str, str], default_label: str = "python", **overrides: Unpack[Overrides]
    ) -> "ClientConfig":
        settings = Environment(env)
        found: Overrides = {
            "api_url": settings.text("API_URL", "BASE_URL"),
            "api_key": settings.text("API_KEY"),
            "agent_label": settings.text("AGENT_LABEL") or default_label,
            "wake": settings.switch("WAKE", cls.wake),
            "wake_timeout": settings.seconds("WAKE_TIMEOUT_MS", cls.wake_timeout),
            "keepalive": settings.switch("HTTP_KEEPALIVE", cls.keepalive),
        }
        return cls(**(found | overrides), daemon_env=dict(env))

    def __post_init__(self) -> None:
        if self.api_url is not None:
            check_url(self.api_url)
            if self.api_key is None:
                raise invalid_configuration(
                    "KEYVM_API_KEY is required when an API URL is set. Unset the URL to use the local daemon."
                )
        if self.api_key is not None and not _API_KEY.fullmatch(self.api_key):
            raise invalid_configuration("KEYVM_API_KEY is not an API key. `keyvm env` prints one.")
        if not 1 <= len(self.agent_label) <= 128:
            raise invalid_configuration("KEYVM_AGENT_LABEL must have 1 to 128 characters.")

    @property
    def on_loopback(self) -> bool:
        return self.api_url is None or is_loopback(httpx.URL(self.api_url).host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_url(text: str) -> None:
    malformed = invalid_configuration(
        "KEYVM_API_URL must look like https://HOST[:PORT][/PATH], with no user name, query or fragment."
    )
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        raise malformed from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or url.fragment:
        raise malformed
    if not 0 < (url.port or 80) < 65536:
        raise malformed
    if url.scheme == "http" and not is_loopback(url.host):
        raise invalid_configuration("KEYVM_API_URL may use plain http only for a loopback host. Use https.")
