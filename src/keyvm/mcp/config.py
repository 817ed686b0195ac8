"""The server's settings, from environment variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from keyvm.client import ClientConfig, KeyvmError
from keyvm.client.connection.wire import checked
from keyvm.client.environment import Environment, invalid_configuration
from keyvm.models.workspaces import OpenRequest


@dataclass(frozen=True)
class Config:
    client: ClientConfig
    pinned_key: str | None = None
    template: str | None = None
    mode: str | None = None
    tool_timeout: float = 120
    # Many clients give up after 60 s, so by default a call that waits for set-up answers before that.
    patience: float = 45
    offer_hint: bool = False
    log_level: str = "info"
    check_for_updates: bool = True
    # These are the tools and groups to list. `used` stands for the usual ones, and `all` for every tool.
    tools: frozenset[str] = frozenset({"used"})
    # A person's session, with which the agent may answer requests in their name.
    session_token: str | None = field(default=None, repr=False)
    # Whether the server runs inside the daemon, whose files are not the caller's.
    is_hosted: bool = False


def load_config(env: Mapping[str, str]) -> Config:
    """Read the settings, or raise `KeyvmError` with the code `invalid_configuration`."""
    settings = Environment(env)
    client = ClientConfig.from_env(env, default_label="mcp")
    tool_timeout = settings.seconds("MCP_TOOL_TIMEOUT_MS", Config.tool_timeout)
    tools = _tools(settings)
    return Config(
        client=replace(client, wake_timeout=min(client.wake_timeout, tool_timeout)),
        pinned_key=_open_field(settings, "WORKSPACE_KEY", "key"),
        template=_open_field(settings, "TEMPLATE", "template"),
        mode=settings.choice("WORKSPACE_MODE", "processful", "file_first"),
        tool_timeout=tool_timeout,
        patience=tool_timeout if settings.text("MCP_TOOL_TIMEOUT_MS") else Config.patience,
        offer_hint=settings.switch("PREWAKE", False) or bool(tools & {"all", "workspace_hint"}),
        tools=tools,
        session_token=_session_token(settings),
        log_level=settings.choice("MCP_LOG_LEVEL", "debug", "info", "warn", "error") or Config.log_level,
        check_for_updates=not (settings.switch("NO_UPDATE_CHECK", False) or env.get("NO_UPDATE_NOTIFIER")),
    )


def _tools(settings: Environment) -> frozenset[str]:
    names = frozenset(re.findall(r"[^\s,]+", (settings.text("MCP_TOOLS") or "").lower())) or Config.tools
    if names - {"all", "used"}:
        from keyvm.mcp.tools import EVERY_TOOL

        groups = sorted({tool.group for tool in EVERY_TOOL})
        if unknown := names - {"all", "used", *groups, *(tool.name for tool in EVERY_TOOL)}:
            raise invalid_configuration(
                f"{settings.spelling('MCP_TOOLS')} names {min(unknown)[:40]}, which is no tool and no group. "
                f"The groups are: used, all, {', '.join(groups)}."
            )
    return names


def _session_token(settings: Environment) -> str | None:
    token = settings.text("SESSION_TOKEN")
    if token and not re.fullmatch(r"sfu_[\w-]+", token, re.ASCII):
        raise invalid_configuration(
            f"{settings.spelling('SESSION_TOKEN')} is no session. `keyvm auth token` prints one."
        )
    return token


def _open_field(settings: Environment, name: str, field: str) -> str | None:
    value = settings.text(name)
    if value is not None:
        try:
            checked(OpenRequest, **{"key": "any", field: value})
        except KeyvmError as error:
            raise invalid_configuration(f"{settings.spelling(name)} is not a valid {error.message}") from None
    return value
