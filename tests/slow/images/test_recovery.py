"""An import that is broken off says why, and the next open of the same key works."""

import os
import random
import shutil
from pathlib import Path

from harness import wait_until
from runtimes.images.building import Image, file, layer, plain
from runtimes.images.opening import failure_to_open, open_image
from runtimes.images.systems import bash_and_glibc

MIB = 1 << 20


def noisy(debian, seed, mebibytes, **options):
    noise = file("noise", random.Random(seed).randbytes(mebibytes * MIB))
    return Image(bash_and_glibc(debian), layer(noise), **options)


def with_small_disk(daemon, folder):
    """Returns the path at which the test sees that disk."""
    folder.mkdir(parents=True, exist_ok=True)
    script = 'mount -t tmpfs -o size=200m tmpfs "$0" && exec "$@"'
    daemon.launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    return Path(f"/proc/{daemon.start().pid}/root{folder}")


def test_a_disk_that_fills_at_any_step(new_daemon, debian, registry, key, tmp_path):
    # This brings the tools into the home, so that the small cache need not hold them.
    daemon = new_daemon(KEYVM_RUNTIME="qemu")
    daemon.open()
    daemon.delete_workspaces()
    daemon.kill()
    daemon.env["KEYVM_CACHE"] = str(tmp_path / "cache")
    disk = with_small_disk(daemon, tmp_path / "cache/images")
    reference = registry.push("large", noisy(debian, 0, 20, packers=[plain, plain]))

    # The blobs take 24 MiB, and unpacking them 44. The merged tar and its spool, or its disk, take more.
    for room in (0, 10, 30, 46, 48):
        (disk / "ballast").write_bytes(b"")
        with (disk / "ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(disk).free - room * MIB)
        error = failure_to_open(daemon, key, reference)
        assert error["details"]["reason"] == "host_disk_full", (room, error)
        # Where only its disk did not fit, the imported image is kept for the next try.
        assert shutil.disk_usage(disk).free == room * MIB or room == 48
    (disk / "ballast").unlink()
    assert open_image(daemon, key, reference).read("/noise") == random.Random(0).randbytes(20 * MIB)


def test_a_cut_pull_and_a_killed_daemon(new_daemon, debian, registry, relay, key):
    # The shared cache must not have this image from an earlier run.
    registry.push("cut", noisy(debian, 0, 1, Env=[f"KEY={key}"]))
    daemon, reference = new_daemon(), f"{relay.host}/cut"
    relay.fault = "cut"
    error = failure_to_open(daemon, key, reference)
    assert (error["details"]["reason"], error["retryable"]) == ("image_pull_interrupted", True)

    relay.fault = "stall"
    opening = daemon.api.post("/v1/workspaces/open", json={"key": key, "image": reference}).json()
    path = f"/v1/operations/{opening['operation']['id']}"
    wait_until(lambda: " MB" in (daemon.api.get(path).json()["operation"]["state_reason"] or ""), "progress")
    daemon.kill()
    relay.fault = None
    relay.released.set()
    assert open_image(daemon.start(), key, reference).sh("echo $KEY") == key
