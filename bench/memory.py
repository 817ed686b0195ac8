"""What workspaces and large output cost the host."""

import asyncio
import json

import psutil

from bench.rig import peak_growth, row, table
from tests.harness import jails_using


async def run(daemon, _):
    table(
        "One `minimal` workspace", "Processes", "Anonymous memory, MiB", "All memory (PSS), MiB", "Disk, MiB"
    )
    workspace = daemon.open()
    session = workspace.start("sleep 600")
    _report_footprint("Resident", workspace)
    workspace.json("POST", f"/exec/{session}/cancel")
    await asyncio.to_thread(workspace.wait_for, residency="frozen")
    _report_footprint("Frozen", workspace)
    workspace.suspend(durable=True)
    _report_footprint("Hibernated or suspended", workspace)

    workspace.resume()
    table("Work", "Daemon before, MiB", "Daemon at its peak, MiB")
    row(
        "1 GiB of output, all streamed",
        *await peak_growth(psutil.Process(daemon.pid), lambda: _stream(workspace)),
    )


def _report_footprint(state, workspace):
    processes = jails_using(workspace.folder)
    maps = [region for process in processes for region in process.memory_maps()]
    disk = sum(path.lstat().st_blocks * 512 for path in workspace.folder.rglob("*"))
    row(
        state,
        len(processes),
        sum(m.anonymous for m in maps) >> 20,
        sum(m.pss for m in maps) >> 20,
        disk >> 20,
    )


def _stream(workspace):
    body, headers = workspace.command("head -c 1G /dev/zero"), {"Accept": "application/x-ndjson"}
    with workspace.daemon.api.stream(
        "POST", f"{workspace.path}/exec", json=body, headers=headers
    ) as response:
        received, end = 0, b""
        for chunk in response.iter_raw():
            received, end = received + len(chunk), (end + chunk)[-2000:]
    assert json.loads(end.splitlines()[-1])["session"]["stdout_size"] == 1 << 30
    assert received > (1 << 30) * 4 // 3
