"""Commands for whoever runs the daemon: setup, doctor and serve."""

import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.common.home import Home

if TYPE_CHECKING:
    from keyvm.runtimes.choice import Choice


def _describe(choice: "Choice") -> str:
    how = "emulated" if choice.is_emulated else f"on {choice.accelerator.name}"
    return f"{choice.runtime.name}, {how}. {choice.accelerator.reason}"


def ensure_ready() -> None:
    """Set up whatever is missing, silently if nothing is."""
    from keyvm.cli import preparation

    preparation.prepare_host(None)
    # The user's own choice of template is built when it is opened.
    preparation.run(partial(preparation.prepare_runtime, None if os.environ.get("KEYVM_TEMPLATE") else []))


def setup(
    template: Annotated[list[str] | None, typer.Option(help="Also build this template now.")] = None,
    host_only: Annotated[bool, typer.Option("--host-only", help="Do only the steps that need root.")] = False,
    user: Annotated[
        str | None, typer.Option(help="With --host-only: prepare the host for this user.")
    ] = None,
) -> None:
    """Install what keyvm needs and build its images. Safe to interrupt and to run again."""
    if (user and not host_only) or (template and host_only):
        raise typer.BadParameter("--user needs --host-only, and --template cannot have it.")
    from keyvm.cli import preparation

    preparation.prepare_host(user)
    if not host_only:
        choice = preparation.run(partial(preparation.prepare_runtime, template or []))
        print(f"Ready: {_describe(choice)}", file=sys.stderr)


def _show(mark: str, subject: str, text: str = "", fix: str | None = None) -> None:
    print(f"{mark:8}{subject}" + (f": {text}" if text else "") + (f"\n{'':8}Fix: {fix}" if fix else ""))


def doctor() -> None:
    """Say what works, what is missing and how to fix it. Exits with 1 if workspaces cannot run."""
    from keyvm.cli import preparation
    from keyvm.runtimes.limits import check_limits

    if preparation.builds_from_debian():
        from keyvm.cli import linux_host

        if not linux_host.report(_show, preparation.image_store()):
            return
    choice = preparation.run(partial(preparation.prepare_runtime, None))
    _show("note" if choice.is_emulated else "ok", "Runtime", _describe(choice))
    for limit in check_limits(choice.runtime.name):
        _show("note" if limit.problem else "ok", limit.subject, limit.problem or "", limit.fix)


def serve(
    allow_plain_http: Annotated[
        bool, typer.Option("--allow-plain-http", help="Listen beyond loopback without TLS.")
    ] = False,
) -> None:
    """Run the daemon in the foreground. Ctrl-C suspends every workspace and stops it."""
    from keyvm.server.daemon import serve as run_daemon

    run_daemon(Home.from_environment(), allows_plain_http=allow_plain_http)
