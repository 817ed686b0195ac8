"""The shell server, a mounted folder and the network, each beside the plainer way."""

import subprocess

import psutil

from bench.rig import Samples, mcp_server, peak_growth, row, table, timing_table
from tests.resources.egress.servers import HOST, Pages, serving

MAKE_TREE = """git init -q
for d in $(seq 100); do mkdir $d; for f in $(seq 100); do echo $d$f >$d/$f; done; done
git add .; git -c user.name=a -c user.email=a@b -c gc.auto=0 commit -qm all"""
# The shell server gives its sandboxes this setting.
STATUS = "git -c core.checkStat=minimal --no-optional-locks status --porcelain"


async def run(daemon, scratch):
    folder = scratch / "mounted"
    (folder / "tree").mkdir(parents=True)
    workspace = daemon.open(idle_policy="never", mounts=[{"host_path": str(folder), "guest_path": "/w"}])
    timing_table()
    await _true(daemon, workspace.key, Samples())

    subprocess.run(["bash", "-ec", MAKE_TREE], cwd=folder / "tree", check=True)
    workspace.write("tree.tar", subprocess.check_output(["tar", "-c", "tree"], cwd=folder))
    workspace.sh("tar -xf tree.tar; rm tree.tar")
    for place in ("~", "/w"):
        workspace.sh(f"cd {place}/tree; git -c core.checkStat=minimal status")
    _three_ways("`git status`, 10,000 files", workspace, folder, lambda _: f"cd tree; {STATUS}")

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


def _three_ways(work, workspace, folder, script_for):
    samples = Samples()
    for _ in range(3):
        with samples.timing("mount"):
            workspace.sh(script_for(HOST), cwd="/w")
        with samples.timing("guest's disk"):
            workspace.sh(script_for(HOST))
        with samples.timing("host"):
            subprocess.run(["bash", "-ec", script_for("127.0.0.1")], cwd=folder, check=True)
    for other in ("guest's disk", "host"):
        samples.report(f"{work}, in a mount", "mount", other)
