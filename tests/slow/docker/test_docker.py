"""Docker in a qemu workspace. It is installed on the host's side, since emulation would take long over it."""

import asyncio

from harness import wait_until
from mmdebstrap import bootstrap

from keyvm.common.home import cache_folder
from keyvm.runtimes.images.archives import write_docker_archive
from keyvm.runtimes.images.store import ImageStore, Recipe

PACKAGES = ["docker.io", "docker-cli", "busybox-static"]
DOCKERFILE = b"""FROM scratch
COPY busybox /
RUN ["/busybox", "sh", "-c", "echo built >/index.html"]
CMD ["/busybox", "httpd", "-f", "-h", "/"]
"""


async def make(build):
    write_docker_archive(await bootstrap(build, PACKAGES, "--variant=minbase"), build.output / "a.tar")


def test_docker_builds_and_runs_an_image_that_outlasts_a_suspend(new_daemon, tmp_path):
    image = asyncio.run(
        ImageStore(tmp_path / "shelf", cache_folder()).get(Recipe("test-docker", repr(PACKAGES), make), print)
    )
    workspace = new_daemon(KEYVM_RUNTIME="qemu").open(
        template=None, image=f"docker-archive:{image / 'a.tar'}"
    )
    # Emulated, it starts more slowly than dockerd is willing to wait for one of its own.
    workspace.start("containerd")
    wait_until(lambda: workspace.run("ctr version").exit_code == 0, "containerd", 300)
    engine = workspace.start("dockerd --cgroup-parent=/commands/docker")
    wait_until(
        lambda: (
            workspace.run("docker info").exit_code == 0
            or workspace.read_output(engine)["session"]["ended_at"]
        ),
        "Docker",
        300,
    )
    log = workspace.read_output(engine)
    assert not log["session"]["ended_at"], log["stderr"]["data"][-3000:]
    workspace.write("/app/Dockerfile", DOCKERFILE, create_parents=True)
    workspace.sh("cd /app; cp /usr/bin/busybox .; docker build -t app . && docker run -dp 8080:80 app")
    workspace.suspend()
    workspace.resume()
    wait_until(
        lambda: workspace.run("busybox wget -qO- http://127.0.0.1:8080").stdout == "built\n", "its answer"
    )
