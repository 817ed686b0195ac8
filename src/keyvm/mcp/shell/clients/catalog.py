"""Each client's files: where its server entry goes, and what turns its own shell off."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from keyvm.mcp.shell.clients.edits import Edit, Include, Put
from keyvm.mcp.shell.clients.hook import (
    COPILOT_CLI_SHELLS,
    HOOK_COMMAND,
    SERVER_NAME,
    posix_command,
    powershell_command,
)

# This covers the longest wait for a sandbox and then the longest command, with time to spare.
_CALL_SECONDS = 900
_HOOK_SECONDS = 30


@dataclass(frozen=True)
class Client:
    server_file: str
    servers_key: str
    server_settings: dict[str, object]
    shell_file: str
    shell_off: Callable[[list[str]], list[Edit]]
    """Returns the edits that turn off the client's own shell, given the command that starts keyvm."""
    next_step: str
    project: str = "."
    """How the entry names the project, for a client that may start the server in another folder."""
    has_args: bool = True
    """False if the entry's `command` is a list that has the arguments too."""

    def launch(self, words: list[str]) -> dict[str, object]:
        return {"command": words[0], "args": words[1:]} if self.has_args else {"command": words}


def _hook(event: str, entry: dict[str, object]) -> Include:
    def is_ours(other: object) -> bool:
        return isinstance(other, dict) and any(
            re.search(rf" {HOOK_COMMAND}($|[ ;])", str(one)) for one in other.values()
        )

    return Include(("hooks", event), entry, is_ours)


def _claude_code(_: list[str]) -> list[Edit]:
    return [Include(("permissions", "deny"), tool) for tool in ("Bash", "PowerShell", "Monitor")]


def _vscode(program: list[str]) -> list[Edit]:
    """Add the hook. On Windows, VS Code's own agent reads `windows`, and Copilot's reads `powershell`."""
    on_windows = dict.fromkeys(("windows", "powershell"), powershell_command(program))
    entry = {"type": "command", "command": posix_command(program), **on_windows, "timeout": _HOOK_SECONDS}
    return [Put(("version",), 1), _hook("PreToolUse", entry)]


def _copilot_cli(program: list[str]) -> list[Edit]:
    entry = {
        "type": "command",
        "matcher": "|".join(COPILOT_CLI_SHELLS),
        "bash": posix_command(program),
        "powershell": powershell_command(program),
    }
    return [Put(("version",), 1), _hook("preToolUse", {**entry, "timeoutSec": _HOOK_SECONDS})]


def _codex(_: list[str]) -> list[Edit]:
    return [Put(("features", "shell_tool"), False)]


def _gemini(_: list[str]) -> list[Edit]:
    return [Include(("tools", "exclude"), "run_shell_command")]


def _opencode(_: list[str]) -> list[Edit]:
    return [Put(("permission", "bash"), "deny")]


def _cursor(program: list[str]) -> list[Edit]:
    """Add the hook for this system, since Cursor has one command for all systems."""
    hook = (powershell_command if sys.platform == "win32" else posix_command)(program)
    return [Put(("version",), 1), _hook("beforeShellExecution", {"command": hook, "failClosed": True})]


CLIENTS = {
    "claude-code": Client(
        ".mcp.json",
        "mcpServers",
        # Without alwaysLoad, the first turn does not wait for the server, and later ones must search for it.
        {"type": "stdio", "alwaysLoad": True, "timeout": _CALL_SECONDS * 1000},
        ".claude/settings.json",
        _claude_code,
        f"Start Claude Code here and approve the {SERVER_NAME} server.",
    ),
    "vscode": Client(
        ".vscode/mcp.json",
        "servers",
        {"type": "stdio"},
        ".github/hooks/keyvm-vscode.json",
        _vscode,
        f"Reload VS Code and trust the {SERVER_NAME} server. Its terminal stays on if hooks are disabled.",
        "${workspaceFolder}",
    ),
    "copilot-cli": Client(
        ".github/mcp.json",
        "mcpServers",
        {"type": "stdio", "tools": ["*"], "timeout": _CALL_SECONDS * 1000},
        ".github/hooks/keyvm-copilot-cli.json",
        _copilot_cli,
        "Start `copilot --deny-tool=shell` here and trust the folder.",
    ),
    "codex": Client(
        ".codex/config.toml",
        "mcp_servers",
        # Codex waits only a second for a server that is not required, and cancels calls that nobody approves.
        {
            "required": True,
            "default_tools_approval_mode": "approve",
            "startup_timeout_sec": 30,
            "tool_timeout_sec": _CALL_SECONDS,
        },
        ".codex/config.toml",
        _codex,
        "Start Codex here and trust the project, or it will not read this file.",
    ),
    "cursor": Client(
        ".cursor/mcp.json",
        "mcpServers",
        {"type": "stdio"},
        ".cursor/hooks.json",
        _cursor,
        f"Restart Cursor and enable the {SERVER_NAME} server in its settings.",
        "${workspaceFolder}",
    ),
    "gemini": Client(
        ".gemini/settings.json",
        "mcpServers",
        {"timeout": _CALL_SECONDS * 1000},
        ".gemini/settings.json",
        _gemini,
        "Start Gemini CLI here and trust the folder, or it will not read this file.",
    ),
    "opencode": Client(
        "opencode.json",
        "mcp",
        {"type": "local", "timeout": _CALL_SECONDS * 1000},
        "opencode.json",
        _opencode,
        "Start opencode here.",
        has_args=False,
    ),
}
