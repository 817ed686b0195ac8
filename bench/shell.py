"""The shell server, a mounted folder and the network, each beside the plainer way."""

import json
import shutil
import subprocess

import psutil

from bench.rig import Samples, mcp_server, peak_growth, row, table, timing_table
from tests.resources.egress.servers import HOST, Pages, serving

MAKE_TREE = """git init -q
for d in $(seq 100); do mkdir $d; for f in $(seq 100); do echo $d$f >$d/$f; done; done
git add .; git -c user.name=a -c user.email=a@b -c gc.auto=0 commit -qm all"""
# The shell server gives its sandboxes this setting.
STATUS = "git -c core.checkStat=minimal --no-optional-locks status --porcelain"
PACKAGES = {"vite": "^6", "react": "^19", "react-dom": "^19", "typescript": "^5", "eslint": "^9"}
NPM_INSTALL = "npm install --silent --prefer-offline --no-audit"


async def run(daemon, scratch):
    folder = scratch / "mounted"
    (folder / "tree").mkdir(parents=True)
    workspace = daemon.open(idle_policy="never", mounts=[{"host_path": str(folder), "guest_path": "/w"}])
    timing_table()
    await _true(daemon, workspace.key, Samples())

    subprocess.run(["bash", "-ec", MAKE_TREE], cwd=folder / "tree", check=True)
    workspace.write("tree.tar", subprocess.check_output(["tar", "-c", "tree"], cwd=folder))
    workspace.sh("tar -xf tree.tar; rm tree.tar")
    workspace.sh("cp -a tree /dev/shm")
    for place in ("~", "/w", "/dev/shm"):
        workspace.sh(f"cd {place}/tree; git -c core.checkStat=minimal status")
    _three_ways("`git status`, 10,000 files", workspace, folder, lambda _: f"cd tree; {STATUS}", times=5)
    _in_memory(workspace, folder)

    write = "dd if=/dev/zero of=big bs=1M count=512 conv=fsync status=none; rm big"
    _three_ways("Write of 512 MiB", workspace, folder, lambda _: write, times=2)

    await _npm_install(daemon, scratch / "project")

    with serving(Pages) as server:
        server.pages = {"/big": bytes(200_000_000)}

        def download(host):
            return f"curl -sSf --noproxy '*' -o big http://{host}:{server.port}/big"

        _three_ways("Download of 200 MB", workspace, folder, download)
        table("Work", "Daemon before, MiB", "Daemon at its peak, MiB")
        growth = await peak_growth(psutil.Process(daemon.pid), lambda: workspace.sh(download(HOST)))
        row("Download of 200 MB", *growth)


async def _true(daemon, key, samples):
    async with mcp_server(daemon, "mcp") as call, mcp_server(daemon, "shell-mcp", "--sandbox", key) as shell:
        for number in range(220):
            kept = samples if number >= 20 else Samples()
            with kept.timing("`exec`"):
                await call("exec", workspace_key=key, command="true")
            with kept.timing("shell"):
                await shell("shell", command="true")
    samples.report("`shell` with `true`", "shell", "`exec`", plus=5)


def _three_ways(work, workspace, folder, script_for, times=None):
    samples = Samples()
    for _ in range(3):
        with samples.timing("mount"):
            workspace.sh(script_for(HOST), cwd="/w")
        with samples.timing("guest's disk"):
            workspace.sh(script_for(HOST))
        with samples.timing("host"):
            subprocess.run(["bash", "-ec", script_for("127.0.0.1")], cwd=folder, check=True)
    samples.report(f"{work}, in a mount", "mount", "guest's disk")
    samples.report(f"{work}, in a mount", "mount", "host", times=times)


def _in_memory(workspace, folder):
    """This is the runtime's own floor, where no file is the host's."""
    samples = Samples()
    for _ in range(5):
        with samples.timing("memory"):
            workspace.sh(STATUS, cwd="/dev/shm/tree")
        with samples.timing("host"):
            subprocess.run(STATUS.split(), cwd=folder / "tree", check=True)
    workspace.sh("rm -r /dev/shm/tree")
    samples.report("`git status`, 10,000 files, in the guest's memory", "memory", "host")


def _sandboxes_programs(daemon, scratch):
    """Return a prefix that runs the sandbox's own Node and npm on the host, which may have other versions."""
    (tree := scratch / "programs").mkdir()
    archive = next(daemon.home.glob("images/v1/python-node-*/root.tar"))
    subprocess.run(["tar", "-xf", archive, "--wildcards", "*usr/*"], cwd=tree, check=True)
    binds = ["--bind", "/", "/", "--dev", "/dev", "--ro-bind", tree / "usr", "/usr"]
    return [
        "bwrap",
        *binds,
        "--setenv",
        "PATH",
        "/usr/bin",
        "--setenv",
        "npm_config_cache",
        scratch / "cache",
    ]


async def _npm_install(daemon, project):
    """The flags are those of `keyvm init`, which keep node_modules on the sandbox's own disk."""
    project.mkdir()
    (project / "package.json").write_text(json.dumps({"dependencies": PACKAGES}))
    flags = ["--sandbox", "npm", "--mount", str(project), "--auto-private", "--network", "registries"]
    samples = Samples()
    async with mcp_server(daemon, "shell-mcp", *flags) as shell:
        await shell("shell", command="npm install --silent; cp package*.json /dev/shm")
        on_host = shutil.copytree(project, project.with_name("on-host"))
        same_programs = _sandboxes_programs(daemon, project.parent)
        for number in range(6):
            # The first round fills the host's cache.
            kept = samples if number else Samples()
            shutil.rmtree(on_host / "node_modules", ignore_errors=True)
            with kept.timing("host"):
                subprocess.run([*same_programs, *NPM_INSTALL.split()], cwd=on_host, check=True)
            for name, place in (("sandbox", project), ("memory", "/dev/shm")):
                await shell("shell", command=f"cd {place}; find node_modules -mindepth 1 -delete")
                with kept.timing(name):
                    result = await shell("shell", command=f"cd {place}; {NPM_INSTALL} && ls node_modules")
                assert "vite" in result.content[0].text, result.content
    samples.report("`npm install` into the guest's memory", "memory", "host")
    samples.report("`npm install` from a warm cache", "sandbox", "host", times=2)
