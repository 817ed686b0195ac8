"""The table of commands."""

from typing import Annotated

import typer

from keyvm.cli.commands import (
    approvals,
    auth,
    backup,
    cluster,
    credentials,
    daemon,
    egress,
    installation,
    operator,
    removals,
    reports,
    secrets,
    shell,
    storage,
    teams,
    templates,
    volumes,
    watching,
    workspaces,
)
from keyvm.cli.fast_path import serve_mcp
from keyvm.common.version import VERSION

# Tracebacks stay plain because Rich's would show local variables, and so keys.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"keyvm {VERSION}")
        raise typer.Exit


@app.callback()
def _keyvm(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A persistent Linux computer for every AI agent."""


@app.command()
def demo() -> None:
    """Open, suspend, wake and fork a workspace through MCP, and show each step's time."""
    operator.ensure_ready()
    from keyvm.cli.commands.demo import run_demo

    run_demo()


@app.command()
def mcp() -> None:
    """Serve the workspace tools to an MCP client on stdin and stdout."""
    serve_mcp()


app.command()(shell.shell_mcp)
app.command()(shell.init)
for command in (operator.setup, operator.doctor, operator.serve, daemon.status, daemon.stop, daemon.env):
    app.command()(command)
app.command()(installation.update)
app.command()(installation.uninstall)
app.command()(storage.df)
app.command()(storage.prune)
app.command()(backup.export)
app.command("import")(backup.import_workspace)
app.command()(backup.backup)
app.add_typer(cluster.app, name="cluster")
app.add_typer(workspaces.app, name="ws")
app.command()(watching.events)
app.add_typer(egress.app, name="egress")
app.add_typer(templates.app, name="template")
app.add_typer(volumes.app, name="volume")
app.add_typer(secrets.app, name="secret")
for person_command in (auth.console, reports.usage, reports.audit):
    app.command()(person_command)
app.add_typer(auth.app, name="auth")
app.add_typer(teams.keys, name="keys")
app.add_typer(teams.projects, name="projects")
app.add_typer(teams.members, name="members")
app.add_typer(removals.organizations, name="organizations")
app.add_typer(removals.account, name="account")
teams.projects.command("rename")(removals.rename_project)
teams.projects.command("rm")(removals.delete_project)
app.add_typer(approvals.app, name="approvals")
app.add_typer(credentials.logins, name="logins")
app.add_typer(credentials.accounts, name="agent-accounts")
