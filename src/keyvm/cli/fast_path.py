"""The commands that must start quickly, and so do without Typer, which is slow to load."""

import sys

OVERVIEW = """\
Usage: keyvm COMMAND [ARGS]...

A persistent Linux computer for every AI agent.

For agents:
  mcp         Serve the workspace tools to an MCP client
  shell-mcp   Serve a sandboxed shell to a coding agent
  init        Set up a coding agent in this folder to use that shell
  demo        Open, suspend, wake and fork a workspace through MCP

Workspaces:
  ws          Open, use, suspend, fork and delete workspaces
  template    Build and inspect what workspaces start from
  volume      Folders that several workspaces share
  secret      Values that commands get, and nobody can read back
  egress      See and change what a workspace may connect to
  events      Show what workspaces and builds have done
  export      Write a workspace to a file
  import      Make a workspace of such a file

People:
  console     Open the console in a browser, signed in
  approvals   Answer what agents ask, and say what they may do unasked
  logins      Save logins that agents sign in with
  agent-accounts
              Switch the credentials that every command gets
  auth        Sign up or sign in at a team's server
  keys        Make, list and revoke API keys
  projects    Make, list, choose, rename and delete projects
  organizations
              List, rename and delete organizations
  account     Rename or delete your own account
  members     Invite people and change their roles
  usage       Show the CPU, memory, storage and egress that were used
  audit       Show who changed what

This host:
  setup       Install what keyvm needs and build its images
  doctor      Say what works, what is missing and how to fix it
  update      Get Debian's latest fixes for QEMU, gVisor and the templates
  uninstall   Delete every workspace and all else that keyvm has stored
  serve       Run the daemon in the foreground
  status      Say whether the daemon runs, and where
  stop        Suspend every workspace and stop the daemon
  env         Print the daemon's URL and key as `export` lines
  df          Show what the disk is used for
  prune       Remove what nothing needs
  backup      Copy the home while its workspaces run
  cluster     Run on several hosts

`keyvm COMMAND --help` says more, and `keyvm --version` prints the version."""


def show_overview() -> None:
    print(OVERVIEW)


def serve_mcp() -> None:
    from keyvm.mcp.pipes import take_pipes

    pipes = take_pipes()
    from keyvm.mcp import create_server
    from keyvm.mcp.stdio import serve

    serve("keyvm-mcp", create_server, pipes)


def begin_shell_server(arguments: list[str]) -> None:
    """Begin to answer the client if these arguments start the shell server, which Typer goes on to do."""
    import os

    only_looks = any(os.environ.get(f"KEYVM_SHELL_{name}") for name in ("PREPARE", "CHECK"))
    if not only_looks and not {"--prepare", "--check", "--help"} & set(arguments):
        from keyvm.mcp.pipes import take_pipes

        take_pipes()


def answer_hook() -> None:
    """Refuse a client's own shell tool. The client runs this before each tool call."""
    import json

    from keyvm.mcp.shell.clients import hook

    try:
        print(json.dumps(hook.decide(sys.stdin.buffer.read())))
    except Exception as error:
        print(f"keyvm: The tool is refused, because the hook cannot decide: {error}.", file=sys.stderr)
        sys.exit(hook.REFUSAL_EXIT_CODE)


COMMANDS = {"--help": show_overview, "-h": show_overview, "mcp": serve_mcp, "shell-hook": answer_hook}
