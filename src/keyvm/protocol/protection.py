"""The files in a mounted folder that the host runs or obeys."""

PROTECTED_ANYWHERE = (".envrc", ".envrc.local", ".envrc.private")
PROTECTED_AT_THE_TOP = (
    ".claude", ".codex", ".cursor", ".vscode", ".mcp.json", ".github/hooks", ".github/mcp.json",
    ".gemini", ".opencode", "opencode.json", "opencode.jsonc",
    ".husky", ".githooks", *PROTECTED_ANYWHERE,
)  # fmt: skip
# These hold the set-up of `keyvm init`. A version without the sign would give the agent the host's shell.
SET_UP_SIGNS = {
    ".mcp.json": b"keyvm-shell",
    ".vscode/mcp.json": b"keyvm-shell",
    ".github/mcp.json": b"keyvm-shell",
    ".cursor/mcp.json": b"keyvm-shell",
    ".codex/config.toml": b"keyvm-shell",
    ".gemini/settings.json": b"keyvm-shell",
    "opencode.json": b"keyvm-shell",
    ".claude/settings.json": b'"Bash"',
    ".github/hooks/keyvm-vscode.json": b"shell-hook",
    ".github/hooks/keyvm-copilot-cli.json": b"shell-hook",
    ".cursor/hooks.json": b"shell-hook",
}
