"""Writes tools.md from the tools' declarations: `python docs/tools.py`."""

import json
from pathlib import Path

from keyvm.mcp import tools as declared
from keyvm.mcp.shell.tools import TOOLS as SHELL_TOOLS

_HEAD = """\
# Tool reference

`python docs/tools.py` writes this page from the tools' declarations, so these are the words that a model
reads. `*` marks a required argument. On [`keyvm mcp`](mcp.md#tools), every tool also takes `timeout_ms`,
and one that names modes takes `workspace_key`. The list that a model gets leaves out the bounds of values,
and the arguments that the daemon's [runtime](runtimes.md#abilities) would refuse.
"""
_FEATURES = {
    "desktop": "Listed once a [desktop](desktop.md) is switched on",
    "approvals": "Listed once [approvals](approvals.md) are in use",
    "logins": "Listed once a [login](logins.md) is saved",
    "agent_accounts": "Listed once there is an [agent account](secrets.md#agent-accounts)",
    "decide": "Listed when the daemon has a [decision model](decide.md)",
    "person": "Listed when the server has [a person's session](approvals.md#answering-over-mcp)",
}
_GROUPS = {
    "Listed by default": declared.TOOLS,
    "Listed with `KEYVM_MCP_TOOLS=all`": declared.UNLISTED_TOOLS,
    "Listed with `KEYVM_PREWAKE=on`": [declared.WORKSPACE_HINT],
    "Listed for [file-first workspaces](file-first.md)": declared.FILE_FIRST_TOOLS,
    **{
        title: [tool for tool in declared.FEATURE_TOOLS if tool.feature == feature]
        for feature, title in _FEATURES.items()
    },
}


def _text(words):
    return words.replace("|", "\\|").replace("<", "&lt;")


def _values(schema):
    if "enum" in schema:
        values = ", ".join(f"`{value}`" for value in schema["enum"])
    elif schema["type"] == "array":
        values = f"{schema['minItems']} to {schema['maxItems']} of: {_values(schema['items'])}"
    elif schema.get("maximum", 1 << 50) < 1 << 50:
        values = f"{schema['minimum']} to {schema['maximum']}"
    elif "maxLength" in schema:
        values = f"text, up to {schema['maxLength']}"
    else:
        values = schema["type"]
    return f"{values}; default `{json.dumps(schema['default'])}`" if "default" in schema else values


def _rows(schema, prefix=""):
    for name, one in schema.get("properties", {}).items():
        star = "*" * (name in schema.get("required", ()))
        yield f"| `{prefix}{name}`{star} | {_values(one)} | {_text(one['description'])} |"
        yield from _rows(one.get("items", one), f"{prefix}{name}{'[]' * ('items' in one)}.")


def _section(tool, modes):
    facts = [f"It {tool.effect}."]
    facts += [f"Group: `{tool.group}`."] if tool in declared.EVERY_TOOL else []
    facts += [f"Permission: `{tool.permission}`."] if tool.permission else []
    facts += [f"Modes: {', '.join(f'`{mode}`' for mode in modes)}."] if modes else []
    rows = list(_rows(tool.schema({}, {})))
    table = ["| Argument | Values | Meaning |", "|---|---|---|", *rows, ""] if rows else []
    return [f"### {tool.name}", "", _text(tool.description), "", f"*{' '.join(facts)}*", "", *table]


def render():
    lines = [_HEAD]
    for title, tools in _GROUPS.items():
        lines += [f"## {title}", "", *(line for tool in tools for line in _section(tool, tool.modes))]
    lines += ["## The [shell server's](shell.md)", ""]
    return "\n".join(lines + [line for tool in SHELL_TOOLS for line in _section(tool, ())])


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render(), encoding="utf-8")
