"""The answer to a client that asks whether it may use a tool, and the command lines that ask for it."""

import json
import re
import shlex
from collections.abc import Sequence

SERVER_NAME = "keyvm-shell"
HOOK_COMMAND = "shell-hook"
# Clients take this exit code as a refusal. After any other failure, VS Code goes ahead.
REFUSAL_EXIT_CODE = 2
COPILOT_CLI_SHELLS = ("bash", "powershell", "write_bash", "write_powershell")
# Copilot's runtime gives a `PreToolUse` hook Claude Code's names.
_CLAUDE_SHELLS = ("Bash", "PowerShell", "Monitor")
_VSCODE_SHELLS = (
    "run_in_terminal", "send_to_terminal", "create_and_run_task", "run_task", "runTests", "run_notebook_cell",
)  # fmt: skip
_REASON = f"Commands do not run on the host here. Use the shell tool of the {SERVER_NAME} MCP server."


class UnclearQuestionError(ValueError):
    """The input does not say which tool is to be used."""


def _plain(name: str) -> str:
    """Normalize a tool's name. VS Code writes the same tool as `run_in_terminal` and `runInTerminal`."""
    return name.replace("_", "").lower()


_SHELLS = set(map(_plain, ("shell", "local_shell", *COPILOT_CLI_SHELLS, *_CLAUDE_SHELLS, *_VSCODE_SHELLS)))


def decide(question: bytes) -> dict[str, object]:
    """Return a denial, or nothing, which leaves the decision to the client. It never approves."""
    try:
        event = json.loads(question)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise UnclearQuestionError("the input is not a JSON object")
    if event.get("hook_event_name") == "beforeShellExecution":
        return {"permission": "deny", "user_message": _REASON, "agent_message": _REASON}
    tool = event.get("tool_name") or event.get("toolName")
    if not isinstance(tool, str):
        raise UnclearQuestionError("the input names no tool")
    if _plain(tool) not in _SHELLS:
        return {}
    # Clients load one another's hook files, so the answer has the forms of all of them.
    denial = {"permissionDecision": "deny", "permissionDecisionReason": _REASON}
    return {**denial, "hookSpecificOutput": {"hookEventName": "PreToolUse", **denial}}


def posix_command(program: Sequence[str]) -> str:
    """Return the hook's command line, which also refuses when keyvm has been moved or cannot start."""
    return f"{shlex.join([*program, HOOK_COMMAND])} || exit {REFUSAL_EXIT_CODE}"


def powershell_command(program: Sequence[str]) -> str:
    """Return the hook's command line for PowerShell, which would turn every failure into exit code 1."""
    # PowerShell takes typographic apostrophes for quotes too.
    words = " ".join("'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'" for word in program)
    attempt = f"& {words} {HOOK_COMMAND}; if ($LASTEXITCODE -eq 0) {{ exit 0 }}"
    return f"try {{ {attempt} }} catch {{ [Console]::Error.WriteLine($_) }}; exit {REFUSAL_EXIT_CODE}"
