"""What users have in a workspace: a new machine's first `node -v`, and a running Vite with Chromium on it."""

import asyncio
import time

from bench.lifecycle import PAUSE_SECONDS
from bench.rig import Samples, other_daemon, timing_table
from tests.harness import HELD

ROUNDS = 5
PAGE = "http://localhost:5173"
ASK_VITE = f"curl -sf {PAGE}/src/main.ts"
ASK_CHROMIUM = "curl -sf http://localhost:9222/json | grep -i vite"
STARTER = "npm pack --silent create-vite@7 && tar xf *.tgz && cp -r package/template-vanilla-ts app"


def _first_node(daemon):
    samples = Samples()
    daemon.open(template="python-node").sh("node -v")
    for _ in range(ROUNDS * 2):
        time.sleep(PAUSE_SECONDS)
        with samples.timing("new"):
            workspace = daemon.open(template="python-node")
            workspace.sh("node -v")
        with samples.timing("in an awake workspace"):
            workspace.sh("node -v")
        daemon.finish(workspace.request("DELETE", headers=HELD))
    samples.report("Create, then `node -v`", "new", "in an awake workspace")


def _start_servers(workspace):
    workspace.sh("sudo apt-get update && sudo apt-get install -y --no-install-recommends chromium")
    workspace.sh(f"{STARTER} && cd app && npm install --silent")
    workspace.start("cd app && npm run dev")
    workspace.sh(f"until {ASK_VITE}; do sleep .1; done")
    workspace.start(f"chromium --headless --no-sandbox --remote-debugging-port=9222 {PAGE}")
    workspace.sh(f"until {ASK_CHROMIUM}; do sleep .1; done")


def _transitions(workspace, name, samples):
    time.sleep(PAUSE_SECONDS)
    with samples.timing(f"Checkpoint {name}"):
        checkpoint = workspace.result("/snapshot", label="kept")["checkpoint_id"]
    with samples.timing(f"Rollback {name}"):
        workspace.result("/rollback", checkpoint=checkpoint)
        workspace.sh("true")
    with samples.timing(f"Suspend {name}"):
        workspace.daemon.finish(workspace.request("POST", "/suspend", headers=HELD))
    time.sleep(PAUSE_SECONDS)
    with samples.timing(f"Resume {name}"):
        workspace.resume()
        workspace.sh("true")


def _with_servers(daemon):
    fields = {"template": "python-node", "idle_policy": "never", "egress": {"mode": "registries"}}
    workspaces = {"busy": daemon.open(**fields), "empty": daemon.open(**fields)}
    _start_servers(workspaces["busy"])
    samples = Samples()
    for _ in range(ROUNDS):
        for name, workspace in workspaces.items():
            _transitions(workspace, name, samples)
        # A machine that had booted from its disk would have been quick for the wrong reason.
        workspaces["busy"].sh(f"{ASK_VITE} && {ASK_CHROMIUM}")
    for work in ("Suspend", "Resume", "Checkpoint", "Rollback"):
        samples.report(
            f"{work} with Vite and Chromium", f"{work} busy", f"{work} empty", beside="an empty one"
        )


async def run(daemon, scratch):
    timing_table()
    await asyncio.to_thread(_with_servers, daemon)
    with other_daemon(daemon, scratch / "spares", KEYVM_WARM_POOL=1) as with_spare:
        await asyncio.to_thread(_first_node, with_spare)
