"""Commands for whoever runs the daemon: setup, doctor and serve."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.common.home import Home, cache_folder

if TYPE_CHECKING:
    from keyvm.runtimes.choice import Choice


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _prepare_host(user: str | None) -> None:
    if sys.platform == "linux":
        from keyvm.cli import linux_host

        linux_host.prepare(user)
    elif user:
        raise typer.BadParameter("--user is for Linux. Nothing here needs an administrator.")


def _prepare_runtime(templates: list[str]) -> "Choice":
    """Choose the runtime, and build these templates for it."""
    import asyncio
    import signal

    from keyvm.common.settings import load_daemon_settings
    from keyvm.resources.templates.builtin import resolve_slug
    from keyvm.resources.templates.snapshots import Templates
    from keyvm.runtimes.choice import Runtimes
    from keyvm.runtimes.contract import MachineError, Shape
    from keyvm.workspaces.refusals import explain

    home = Home.from_environment()
    started = time.monotonic()
    home.create()
    runtimes = Runtimes(load_daemon_settings(), home)

    def report(step: str) -> None:
        _say(f"[{time.monotonic() - started:5.1f} s] {step}")

    async def build() -> "Choice":
        try:
            slugs = [resolve_slug(name) for name in templates]
            choice = await runtimes.choose(report)
            builder = Templates(choice.runtime, cache_folder())
            for slug in slugs:
                base = await builder.base(slug, None, report)
                await builder.snapshot(await choice.runtime.blueprint(base, Shape(), report), report)
            return choice
        finally:
            # A running daemon may be about to use what looks unused.
            if not home.has_daemon():
                await runtimes.close()

    # asyncio turns SIGINT into a cancellation, which lets builds clean up.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        return asyncio.run(build())
    except KeyboardInterrupt:
        _say("Interrupted. Run it again to go on from the last finished step.")
        raise typer.Exit(130) from None
    except (MachineError, OSError) as error:
        raise explain(error) from error


def _describe(choice: "Choice") -> str:
    how = "emulated" if choice.is_emulated else f"on {choice.accelerator.name}"
    return f"{choice.runtime.name}, {how}. {choice.accelerator.reason}"


def ensure_ready() -> None:
    """Set up whatever is missing, silently if nothing is."""
    _prepare_host(None)
    _prepare_runtime(["minimal"])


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
    _prepare_host(user)
    if not host_only:
        _say(f"Ready: {_describe(_prepare_runtime(['minimal', *(template or [])]))}")


def _show(mark: str, subject: str, text: str = "", fix: str | None = None) -> None:
    print(f"{mark:8}{subject}" + (f": {text}" if text else "") + (f"\n{'':8}Fix: {fix}" if fix else ""))


def doctor() -> None:
    """Say what works, what is missing and how to fix it. Exits with 1 if workspaces cannot run."""
    from keyvm.runtimes.limits import check_limits

    if sys.platform == "linux":
        from keyvm.cli import linux_host

        if not linux_host.report(_show):
            return
    choice = _prepare_runtime([])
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
