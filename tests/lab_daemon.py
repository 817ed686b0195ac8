"""Starts a daemon whose emulator keeps time by counting instructions, for a lab that runs microsandbox.

By the host's clock a nested snapshot takes about as long as microsandbox is willing to wait for one. By this
clock it takes a quarter of that, however busy the host is. A nested QEMU all but stands still by it.
"""

import dataclasses
import runpy

from keyvm.host.architecture import ARCHITECTURES
from keyvm.runtimes.qemu import command

# An instruction takes 2 ns, and the time stamp counter counts those nanoseconds.
_CLOCK = ["-icount", "shift=1"]
_TSC_KHZ = 1_000_000

x86, base_command = ARCHITECTURES["x86_64"], command.base_command
ARCHITECTURES["x86_64"] = dataclasses.replace(
    x86,
    # Naming the feature also keeps the lab's snapshots apart from others in the cache.
    emulated_cpu=f"{x86.emulated_cpu},svm=on",
    emulated_kernel_arguments=x86.emulated_kernel_arguments.format(tsc_khz=_TSC_KHZ),
)
command.base_command = lambda *arguments: [*base_command(*arguments), *_CLOCK]
runpy.run_module("keyvm", run_name="__main__")
