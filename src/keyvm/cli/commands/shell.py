"""`keyvm shell-mcp` and `keyvm init`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyvm.cli.output import errors_reported, progress_shown, tell
from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from keyvm.mcp.shell.flags import Flags

_BAD_FLAGS = 2


def _option(name: str, metavar: str | None, meaning: str) -> Any:
    variable = "KEYVM_SHELL_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", metavar=metavar, envvar=variable, help=meaning)


def _repeatable(name: str, metavar: str, meaning: str) -> Any:
    """Declare a repeatable option. Typer would split its variable at spaces, which paths can have."""
    variable = f"KEYVM_SHELL_{name.upper()}"

    def or_from_environment(given: list[str] | None) -> list[str]:
        return given or [
            one.strip() for one in re.split("[;\n]", os.environ.get(variable, "")) if one.strip()
        ]

    meaning = f"{meaning} May be repeated, or set in {variable} with `;` between."
    return typer.Option(f"--{name}", metavar=metavar, callback=or_from_environment, help=meaning)


Many = list[str] | None
Name = Annotated[str | None, _option("sandbox", "NAME", "The sandbox's name, which is its workspace key.")]
Image = Annotated[str | None, _option("image", "REF", "An OCI image with bash, in place of a template.")]
Template = Annotated[str | None, _option("template", "NAME", "What it starts from. Default: python-node.")]
Mounts = Annotated[
    Many, _repeatable("mount", "HOST[:GUEST][:ro]", "Share a host folder, by default at its own path.")
]
Hidden = Annotated[Many, _repeatable("hide", "PATH", "Keep a mounted file or folder from the sandbox.")]
Private = Annotated[Many, _repeatable("private", "PATH", "Keep a folder on the sandbox's own disk.")]
AutoPrivate = Annotated[
    bool, _option("auto-private", None, "Make .venv, node_modules, target and the like private.")
]
Shared = Annotated[Many, _repeatable("share", "PATH", "Share a path that would be hidden or private.")]
ConfigWrites = Annotated[
    bool, _option("allow-config-writes", None, "Let the sandbox change git's and clients' configuration.")
]
Cpus = Annotated[int | None, _option("cpus", "N", "The number of CPUs.")]
Memory = Annotated[str | None, _option("memory", "SIZE", "Such as 4G. A plain number is MiB.")]
Disk = Annotated[str | None, _option("disk", "SIZE", "Such as 40G. A plain number is GiB.")]
Network = Annotated[str | None, _option("network", "MODE", "none, registries, allowlist or internet.")]
Allowed = Annotated[Many, _repeatable("allow", "HOST", "A domain, *.domain, address or range to allow.")]
Secrets = Annotated[Many, _repeatable("secret", "NAME", "Bind a secret that `keyvm secret set` has stored.")]
SshAgent = Annotated[bool, _option("ssh-agent", None, "Let the sandbox sign with the host's SSH agent.")]


def _flags(context: typer.Context) -> "Flags":
    from dataclasses import fields

    from keyvm.mcp.shell.flags import Flags

    given = {one.name: context.params.get(one.name) for one in fields(Flags)}
    return Flags(**{name: value for name, value in given.items() if value not in (None, [], ())})


def shell_mcp(
    context: typer.Context,
    sandbox: Name = None,
    image: Image = None,
    template: Template = None,
    mount: Mounts = None,
    hide: Hidden = None,
    private: Private = None,
    auto_private: AutoPrivate = False,
    share: Shared = None,
    allow_config_writes: ConfigWrites = False,
    cpus: Cpus = None,
    memory: Memory = None,
    disk: Disk = None,
    network: Network = None,
    allow: Allowed = None,
    secret: Secrets = None,
    ssh_agent: SshAgent = False,
    project: Annotated[
        Path | None, _option("project", "FOLDER", "The project whose files these flags come from.")
    ] = None,
    prepare: Annotated[bool, _option("prepare", None, "Make the sandbox, with progress, and exit.")] = False,
    check: Annotated[bool, _option("check", None, "Check the flags, change nothing, and exit.")] = False,
) -> None:
    """Serve a sandboxed shell to a coding agent on stdin and stdout."""
    from keyvm.mcp.shell.consent import settings_for
    from keyvm.mcp.shell.flags import invalid_flag

    with errors_reported(exit_code=_BAD_FLAGS):
        settings = settings_for(_flags(context), project, serves=not prepare and not check)
        wanted = settings.wanted()
        if prepare and check:
            raise invalid_flag(
                "--check changes nothing, and --prepare makes the sandbox.", "Pass one of them."
            )
    if not prepare and not check:
        from keyvm.mcp.pipes import take_pipes
        from keyvm.mcp.shell.server import create_server
        from keyvm.mcp.stdio import serve

        serve("keyvm-shell", lambda config: create_server(config, settings, wanted), take_pipes())
        return

    import asyncio

    from keyvm.client import ClientConfig
    from keyvm.mcp.shell import preflight

    config = ClientConfig.from_env(os.environ, default_label="cli")
    with progress_shown():
        summary = asyncio.run((preflight.prepare if prepare else preflight.check)(config, settings, wanted))
    for name, value in summary.items():
        print(f"{name:<15}{value}")


def init(
    context: typer.Context,
    client: Annotated[
        str, typer.Argument(help="claude-code, vscode, copilot-cli, codex, cursor, gemini or opencode.")
    ],
    sandbox: Name = None,
    image: Image = None,
    template: Template = None,
    mount: Mounts = None,
    hide: Hidden = None,
    private: Private = None,
    share: Shared = None,
    allow_config_writes: ConfigWrites = False,
    cpus: Cpus = None,
    memory: Memory = None,
    disk: Disk = None,
    network: Network = None,
    allow: Allowed = None,
    secret: Secrets = None,
    ssh_agent: SshAgent = False,
    command: Annotated[
        str | None, typer.Option(metavar="PROGRAM", help="How to start keyvm. Default: from PATH.")
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Forget the flags of earlier runs.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the changes and write nothing.")] = False,
) -> None:
    """Set up a coding agent in this folder to run its commands in a sandbox."""
    from keyvm.mcp.shell.clients.plan import plan_for

    try:
        plan = plan_for(client, Path.cwd(), _flags(context), command, reset=reset)
    except KeyvmError as error:
        with errors_reported(exit_code=_BAD_FLAGS if error.code == "invalid_configuration" else 1):
            raise
    changes = plan.changes
    for change in changes:
        print(change.diff(), end="")
    if not dry_run:
        for change in changes:
            change.write()
    for warning in plan.warnings:
        tell(warning)
    if not changes:
        tell(f"{client} is set up already, so nothing was changed.")
    elif dry_run:
        tell("Nothing was written.")
    else:
        tell("To make or update the sandbox now, run `keyvm shell-mcp --prepare`.")
        tell(f"{plan.next_step} Then ask the agent to run `uname -n`, which prints the sandbox's host name.")
