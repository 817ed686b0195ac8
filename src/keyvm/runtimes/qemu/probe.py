"""Choosing between KVM and emulation. A /dev/kvm that opens may still be unable to boot a kernel."""

import asyncio
import json
import os
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import Accelerator
from keyvm.runtimes.host.files import boot_id, write_atomically
from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.host.programs import run_program
from keyvm.runtimes.host.requirements import check_kvm
from keyvm.runtimes.qemu.command import base_command, devices_for

PROBE_SECONDS = 8


async def boot_failure(accelerator: str, tools: Path, boot: Path, seconds: float) -> str | None:
    """Boot a kernel, and return why it did not reach its initramfs, or None if it did."""
    jail = jail_command(tools, readable={"/boot": boot}, devices=devices_for(accelerator))
    qemu = [*base_command(accelerator, "keyvm_probe=1"), "-m", "256M", "-serial", "stdio"]
    lines: list[str] = []
    try:
        async with asyncio.timeout(seconds):
            await run_program([*jail, "--die-with-parent", "--", *qemu], name="QEMU", on_line=lines.append)
    except TimeoutError:
        failure = f"a kernel had not booted after {seconds:g} s"
    except KeyvmError:
        failure = f"QEMU stopped ({' '.join(lines[-1:])})"
    else:
        failure = "the kernel stopped early"
    return None if any("keyvm: booted" in line for line in lines) else failure


async def choose_accelerator(tools: Path, boot: Path, cache: Path) -> Accelerator:
    if problem := check_kvm().problem:
        return Accelerator("tcg", problem)
    remembered = cache / f"kvm-probe-v1-{os.getuid()}.json"
    if remembered.exists() and (stored := json.loads(remembered.read_text()))["boot_id"] == boot_id():
        failure = stored["failure"]
    else:
        failure = await boot_failure("kvm", tools, boot, PROBE_SECONDS)
        cache.mkdir(parents=True, exist_ok=True)
        await asyncio.to_thread(
            write_atomically, remembered, json.dumps({"boot_id": boot_id(), "failure": failure})
        )
    if failure:
        return Accelerator("tcg", f"/dev/kvm opens, but {failure}.")
    return Accelerator("kvm", "A kernel booted on /dev/kvm.")
