"""Start the agent as process 1. The argument says what has been prepared for it, and by whom."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Awaitable, Callable

from keyvm.guest import pipes
from keyvm.guest.agent import Agent
from keyvm.guest.file_changes import remove_abandoned_drafts
from keyvm.guest.port import Port
from keyvm.guest.system import System

Prepared = tuple[System, Callable[[Port], Awaitable[object]]]


def _on_qemu() -> Callable[[], Prepared]:
    from keyvm.guest.linux import boot
    from keyvm.guest.linux.system import Linux

    boot.prepare_system()
    return lambda: (Linux([]), lambda port: port.serve(boot.find_port()))


def _on_gvisor() -> Callable[[], Prepared]:
    from keyvm.guest.gvisor.system import Gvisor

    os.set_blocking(0, False)
    pipes.replace_those_of_the_base()
    return lambda: (Gvisor(), lambda port: port.serve(0))


def _on_microsandbox() -> Callable[[], Prepared]:
    from keyvm.guest.linux.system import Linux
    from keyvm.guest.microsandbox import boot
    from keyvm.guest.microsandbox.dialer import keep_dialling

    boot.enter_namespaces()
    shares = boot.prepare_system()
    return lambda: (Linux(shares), keep_dialling)


async def serve(finish_preparing: Callable[[], Prepared]) -> None:
    # Process 1 receives only the signals that it handles, so this makes it deaf to SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    system, talk_to_host = finish_preparing()
    remove_abandoned_drafts()
    agent = Agent(system, lambda: port.open_stream())
    port: Port = Port(agent.accept)
    # The collector would otherwise walk the standard library again and again, slowly when emulated.
    gc.freeze()
    await talk_to_host(port)


if __name__ == "__main__":
    os.umask(0o022)
    # What forks comes before the event loop, and what needs the loop after it.
    prepare = {"qemu": _on_qemu, "gvisor": _on_gvisor, "microsandbox": _on_microsandbox}[sys.argv[1]]
    asyncio.run(serve(prepare()))
