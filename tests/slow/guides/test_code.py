"""Code cells on a real kernel."""

import base64
import io
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from client.support import client_of, eventually, keyvm, kill_machine, refused, sh
from mcp_servers.workspaces.driver import OnKey, connect
from PIL import Image


def test_a_cell_returns_its_streams_value_displays_and_error(default):
    cell = default.code.run(
        "import os, sys\nfor n in range(2):\n    print('é', n)\nprint('warned', file=sys.stderr)\n"
        "display({'a': 1})\n6 * 7"
    )
    assert (cell.state, cell.stdout, cell.stderr, cell.value) == ("succeeded", "é 0\né 1\n", "warned\n", "42")
    assert [(one.is_value, one.text) for one in cell.outputs] == [(False, "{'a': 1}"), (True, "42")]
    failed = default.code.run("def divide(a):\n    return a / 0\nprint('before')\ndivide(n)")
    assert (failed.state, failed.stdout, failed.error.name) == ("failed", "before\n", "ZeroDivisionError")
    assert "return a / 0" in failed.error.traceback
    assert "\x1b" not in failed.error.traceback
    assert default.code.run("input()").error.name == "StdinNotImplementedError"
    assert default.code.run("!echo from a shell").stdout.strip() == "from a shell"


def test_a_flood_of_output_keeps_its_start_and_its_end(default):
    cell = default.code.run("for n in range(400_000): print(n)\nfor n in range(120): display(n)\n'last'")
    assert (cell.stdout[:4], cell.stdout[-7:], "bytes omitted" in cell.stdout) == ("0\n1\n", "399999\n", True)
    assert (len(cell.outputs), cell.omitted_outputs, cell.value) == (101, 20, "'last'")
    huge = default.code.run("display({'text/plain': 'x' * (30 << 20)}, raw=True); 1")
    assert (huge.omitted_outputs, huge.value) == (1, "1")


def test_variables_last_through_a_suspend_and_a_fork(default, key):
    default.code.run("import numpy; kept = numpy.arange(4)")
    default.suspend()
    copy = default.fork(key)
    assert copy.code.run("kept += 1; int(kept.sum())").value == "10"
    cell = default.code.run("int(kept.sum())")
    assert (cell.value, cell.new_kernel) == ("6", False)


def test_a_timeout_interrupts_and_keeps_the_variables(default):
    cell = default.code.run("count = 0\nprint('began')\nwhile True: count += 1", timeout=1)
    assert (cell.state, cell.stdout, cell.error.name) == ("timed_out", "began\n", "KeyboardInterrupt")
    assert default.code.run("count > 0").value == "True"


def test_contexts_are_apart_and_a_restart_ends_code_that_ignores_interrupts(default):
    default.code.run("mine = 1")
    assert default.code.run("mine", context="other", cwd="/tmp").error.name == "NameError"
    assert default.code.run("%pwd", context="other").value == "'/tmp'"
    with refused("context_exists"):
        default.code.run("1", context="other", cwd="/usr")
    deaf = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(999)"
    stuck = default.code.run(deaf, context="other", timeout=0.5)
    assert (stuck.state, "Restart" in stuck.note) == ("timed_out", True)
    assert {one.name: one.state for one in default.code.contexts()} == {"default": "idle", "other": "busy"}
    assert "did not run" in default.code.run("open('ran', 'w')", context="other", timeout=0.2).note
    fresh = default.code.run("import os; os.path.exists('/tmp/ran')", context="other", restart=True)
    assert (fresh.value, fresh.new_kernel) == ("False", True)
    default.code.close("other")
    assert [one.name for one in default.code.contexts()] == ["default"]
    assert (default.code.run("mine").value, sh(default, "ls -d /dev/shm/keyvm-kernel-* | wc -l")) == (
        "1",
        "1",
    )


def test_a_kernel_that_died_says_so(daemon, client, default, key):
    workspace = default.fork(key)
    died = workspace.code.run("import os; os._exit(3)")
    assert (died.state, "exited with code 3" in died.note) == ("kernel_died", True)
    hog = workspace.code.run("hog = [bytearray(b'x') * (100 << 20) for _ in range(100)]")
    assert (hog.state, hog.new_kernel, "out of memory" in hog.note) == ("kernel_died", True, True)
    sh(workspace, f"kill -9 {workspace.code.run('import os; os.getpid()').value}")
    eventually(lambda: workspace.code.contexts()[0].state == "dead")
    assert "killed by signal 9" in workspace.code.run("1").note
    with ThreadPoolExecutor() as pool:
        running = pool.submit(
            workspace.code.run, "print(1, file=open('once', 'a'), flush=True); __import__('time').sleep(99)"
        )
        eventually(lambda: workspace.commands.run("test -s once && sync").exit_code == 0)
        kill_machine(daemon, workspace.id)
        assert running.result().state == "kernel_died"
    assert sh(workspace, "cat once") == "1"


def test_a_cell_that_is_sent_again_runs_once(shared_default):
    body = {"cell_id": uuid.uuid4().hex, "code": "runs = globals().get('runs', 0) + 1; runs"}
    first = shared_default.json("POST", "/code/run", json=body)
    assert shared_default.json("POST", "/code/run", json=body | {"restart": True}) == first


def test_another_template_names_its_install(client, key):
    workspace = client.open(key, template="minimal", egress={"mode": "registries"})
    with refused("kernel_unavailable") as caught:
        workspace.code.run("1")
    sh(workspace, re.findall("`(.*?)`", caught.value.hint)[1])
    assert workspace.code.run("1 + 1").value == "2"


def test_the_tool_shows_tables_and_charts_and_a_cancel_interrupts(daemon, default):
    with connect(daemon.env) as server:
        workspace = OnKey(server, default.key)
        wide = (
            "import pandas as pd; frame = pd.DataFrame({f'column {n}': range(50) for n in range(25)}); frame"
        )
        lines = workspace.call("run_code", code=wide)["value"].splitlines()
        assert (lines[0].count("|"), lines[2][:6], lines[-1]) == (25, "1|1|1|", "[30 of 50 rows]")
        result = workspace.begin("run_code", code="frame.iloc[:, :2].plot();").result()
        assert json.loads(result.content[0].text) == {"state": "succeeded"}
        assert Image.open(io.BytesIO(base64.b64decode(result.content[1].data))).width > 300
        assert workspace.call("run_code", code="print('x' * 100_000); 1 / 0")["error"].startswith(
            "ZeroDivision"
        )
        assert server.last_size < 18_000
        call = workspace.begin("run_code", code="import time; open('/tmp/sleeps', 'w'); time.sleep(999)")
        eventually(lambda: workspace.run("test -e /tmp/sleeps")["exit_code"] == 0)
        call.cancel()
        assert workspace.call("run_code", code="len(frame)")["value"] == "50"


@pytest.mark.parametrize(
    ("code", "exit_code", "printed"), [("print(1); 2", 0, b"1\n2\n"), ("nothing", 1, b"")]
)
def test_the_command_line(daemon, default, code, exit_code, printed):
    assert (
        keyvm(daemon, "ws", "code", default.key, "-", input=code.encode(), code=exit_code).stdout == printed
    )


def test_a_cells_timeout_waits_while_its_workspace_is_held_for_memory(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=2560, KEYVM_FREEZE_AFTER_SECONDS=3600)
    neighbour = daemon.open(idle_policy="never")
    growing = daemon.open(template="default")
    with client_of(daemon) as client, ThreadPoolExecutor(1) as pool:
        code = client.get(growing.key).code
        code.run("1")
        cell = pool.submit(code.run, "len(b'x' * (900 << 20)) >> 20", timeout=10)
        growing.wait_for(residency="frozen")
        assert not wait([cell], timeout=12).done
        neighbour.suspend()
        assert (cell.result().state, cell.result().value) == ("succeeded", "900")
