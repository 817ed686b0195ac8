"""The host's disk fills to its last block at each named step of an operation."""

import contextlib
import os
import shutil

import pytest
from namespaces import in_namespaces
from slow.faults.operations import OPERATIONS, Build, steps_of

pytestmark = pytest.mark.timeout(3600)
CASES = [
    pytest.param(runtime, kind, id=f"{runtime}-{kind.__name__.lower()}")
    for runtime in ("gvisor", "qemu")
    for kind in OPERATIONS
    if (runtime, kind) != ("qemu", Build)
]


def fill(path):
    with path.open("wb") as filler:
        while free := shutil.disk_usage(path).free:
            with contextlib.suppress(OSError):
                os.posix_fallocate(filler.fileno(), path.stat().st_size, min(free, 256 << 20))


@pytest.mark.parametrize(("runtime", "kind"), CASES)
@in_namespaces
def test_a_full_disk_fails_the_operation_and_nothing_else(
    request, new_world, points, tmp_path, runtime, kind
):
    # The guard would have a say only if the disk filled slowly.
    world = new_world(runtime, KEYVM_DISK_RESERVE_MIB=0)
    filler = tmp_path / "filler"
    for step in steps_of(kind, world, points):
        operation = kind(world)
        points.arm(step, lambda: fill(filler))
        try:
            outcome = operation.run()
        finally:
            points.arm()
            filler.unlink(missing_ok=True)
        print("At", step, "it", outcome["state"])
        assert outcome["state"] == "succeeded" or "disk" in str(outcome["error"]), outcome
        # QEMU's RAM is a sparse file, and the kernel kills a process that it cannot give a page of one.
        operation.check(outcome["state"] == "succeeded", may_lose_memory=runtime == "qemu")
        world.check_for_leaks()
        world.check_log()
