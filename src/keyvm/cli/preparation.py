"""Getting this computer ready for workspaces: the host, the runtime and the built-in templates."""

import asyncio
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import typer

from keyvm.common.home import Home, cache_folder
from keyvm.common.settings import load_daemon_settings
from keyvm.resources.templates.builtin import FIRST_LAYERS, SOFTWARE, resolve_slug
from keyvm.resources.templates.snapshots import Templates
from keyvm.runtimes.choice import Choice, Runtimes
from keyvm.runtimes.contract import MachineError, Shape
from keyvm.runtimes.images.progress import Report, kept_alive
from keyvm.runtimes.images.store import ImageStore
from keyvm.workspaces.refusals import explain

T = TypeVar("T")


def builds_from_debian() -> bool:
    return sys.platform == "linux" and load_daemon_settings().runtime != "microsandbox"


def prepare_host(user: str | None) -> None:
    if builds_from_debian():
        from keyvm.cli import linux_host

        linux_host.prepare(user)
    elif user:
        raise typer.BadParameter("--user is for qemu and gvisor. The microsandbox runtime needs no root.")


def unprepare_host() -> None:
    if sys.platform == "linux":
        from keyvm.cli import linux_host

        linux_host.remove_profile()


def run(work: Callable[[Report], Awaitable[T]]) -> T:
    """Run long work, with its progress on stderr."""
    started = time.monotonic()

    def say(step: str) -> None:
        print(f"[{time.monotonic() - started:5.1f} s] {step}", file=sys.stderr, flush=True)

    async def reporting() -> T:
        async with kept_alive(say) as report:
            return await work(report)

    Home.from_environment().create()
    # asyncio turns SIGINT into a cancellation, which lets builds clean up.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        return asyncio.run(reporting())
    except KeyboardInterrupt:
        print("Interrupted. Run it again to go on from the last finished step.", file=sys.stderr)
        raise typer.Exit(130) from None
    except (MachineError, OSError) as error:
        raise explain(error) from error


async def _prepare(runtimes: Runtimes, slugs: list[str], report: Report) -> Choice:
    async def choose() -> Choice:
        choice = await runtimes.choose(report)
        if slugs:
            await choice.runtime.images.agent(report)
        return choice

    try:
        # The installation of packages keeps one processor busy, and the runtime's own images the other.
        async with asyncio.TaskGroup() as tasks:
            choosing = tasks.create_task(choose())
            for slug in slugs:
                await runtimes.named(runtimes.likely).images.template(SOFTWARE[slug], report)
        choice = choosing.result()
        templates = Templates(choice.runtime, cache_folder())
        for slug in slugs:
            base = await templates.base(slug, None, report)
            await templates.snapshot(await choice.runtime.blueprint(base, Shape(), report), report)
        return choice
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    finally:
        # A running daemon may be about to use what looks unused.
        if not Home.from_environment().has_daemon():
            await runtimes.close()


async def prepare_runtime(templates: list[str] | None, report: Report) -> Choice:
    """Choose the runtime. Unless `templates` is None, build what a first workspace needs, and those too."""
    slugs = (
        [] if templates is None else [*([FIRST_LAYERS] if builds_from_debian() else ["default"]), *templates]
    )
    runtimes = Runtimes(load_daemon_settings(), Home.from_environment())
    return await _prepare(runtimes, list(dict.fromkeys(map(resolve_slug, slugs))), report)


def image_store() -> ImageStore:
    return ImageStore(Home.from_environment().images, cache_folder())


async def update_images(report: Report) -> dict[str, list[str]]:
    """Renew the images that this home has. They take effect only after a template has booted on them."""
    from keyvm.runtimes.gvisor.probe import patched_runsc
    from keyvm.runtimes.images.agent import interpreter_recipe
    from keyvm.runtimes.images.boot import kernel_recipe
    from keyvm.runtimes.images.debian.mirror import open_mirror
    from keyvm.runtimes.images.debian.update import UpdatingStore
    from keyvm.runtimes.images.linux import LinuxImages
    from keyvm.runtimes.images.tools import skopeo_recipe, tools_recipe

    home = Home.from_environment()
    current = image_store()
    async with open_mirror(current.downloads, lambda step: report(step.capitalize())) as mirror:
        store = UpdatingStore(home.images, cache_folder(), (await mirror.read_index())[0])
    images = LinuxImages(store)
    old, new = [
        await patched_runsc(store, await one.get(tools_recipe(), report) / "usr/bin/runsc", report)
        for one in (current, store)
    ]
    if new.misfit and not old.misfit:
        store.hold_back(tools_recipe())
        print("QEMU and gVisor stay as they are: Debian's new gVisor needs a newer keyvm.")
    for recipe in (interpreter_recipe(), kernel_recipe(await images.tools(report)), skopeo_recipe()):
        if store.find(recipe):
            await store.get(recipe, report)
    slugs = [slug for slug, software in SOFTWARE.items() if images.built_template(software)]
    await _prepare(Runtimes(load_daemon_settings(), home, store), slugs, report)
    return await asyncio.to_thread(store.commit)
