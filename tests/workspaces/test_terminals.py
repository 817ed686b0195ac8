import base64
import json

import pytest
from harness import refusal, wait_until
from terminals import Terminal
from websockets.exceptions import ConnectionClosed, InvalidStatus


@pytest.mark.contract
def test_a_terminal_has_a_size_job_control_and_survives_a_suspend(daemon):
    workspace = daemon.open()
    terminal = Terminal(workspace, rows=30, cols=100)
    terminal.type("kept=$((6 * 7)); stty size; echo $TERM; sleep 999\n")
    terminal.expect("30 100\r\nxterm-256color")
    wait_until(lambda: workspace.run("pgrep -x sleep").exit_code == 0, "the job")
    workspace.suspend()
    workspace.resume()
    terminal.type("\x03")
    wait_until(lambda: workspace.run("pgrep -x sleep").exit_code == 1, "the job's end")
    assert workspace.json("POST", f"{terminal.path}/resize", json={"rows": 40, "cols": 90})["rows"] == 40
    terminal.type('echo "$kept $(stty size) 東京"; exit 3\n')
    terminal.expect("42 40 90 東京")
    wait_until(lambda: terminal.state()["exit_code"] == 3, "the exit")
    assert refusal(terminal.type("x"))[2] == "terminal_closed"


def test_attaching_replays_from_an_offset_and_takes_input(ws):
    terminal = Terminal(
        ws, argv=["bash", "-c", "stty -echo; echo 0123456789; read a; stty size; echo got $a"]
    )
    terminal.expect("9\r\n")
    with terminal.attach("offset=4&output_format=binary") as socket:
        assert socket.recv(30) == (4).to_bytes(8) + b"456789\r\n"
        socket.send(json.dumps({"type": "resize", "rows": 5, "cols": 6}))
        socket.send(b"a")
        socket.send(json.dumps({"type": "input", "data": base64.b64encode(b"b\n").decode()}))
        *output, end = socket
    assert b"".join(part[8:] for part in output) == b"5 6\r\ngot ab\r\n"
    assert json.loads(end)["session"]["exit_code"] == 0


def test_bad_attachments_are_refused_and_one_can_take_its_terminal_with_it(ws):
    terminal = Terminal(ws, argv=["sleep", "999"])
    for query, message, code in (("read_only=true", b"x", 4403), ("", "[", 4422)):
        with terminal.attach(query) as socket:
            socket.send(message)
            assert json.loads(socket.recv(30))["error"]["error"]["details"]["hint"]
            with pytest.raises(ConnectionClosed, match=str(code)):
                socket.recv(30)
    with pytest.raises(InvalidStatus, match="422"):
        terminal.attach("offset=-1")
    assert terminal.state()["state"] == "running"
    with terminal.attach("close_on_disconnect=true"):
        pass
    wait_until(lambda: terminal.state()["term_signal"] == 1, "the hang-up")
    terminal.path = "/pty/unknown"
    with pytest.raises(InvalidStatus, match="404"):
        terminal.attach()


def test_input_is_typed_once_and_closing_ends_all_that_was_started(ws):
    terminal = Terminal(ws, argv=["bash", "-c", "trap '' HUP; setsid sleep 998 & stty -echo; echo on; cat"])
    terminal.expect("on")
    for text, key in (("a", "same"), ("a", "same"), ("b\n", "other")):
        terminal.type(text, headers={"Idempotency-Key": key})
    terminal.expect("ab\r\n")
    assert terminal.offset == len("on\r\nab\r\n")
    assert ws.json("DELETE", terminal.path)["term_signal"] == 9
    assert ws.run("pgrep -fx 'sleep 998'").exit_code == 1
    assert Terminal(ws, argv=["no-such-program"]).opened["state"] == "failed_to_start"


def test_only_an_attachment_that_is_not_passive_keeps_it_awake(drowsy):
    watched, used = (Terminal(drowsy.open()) for _ in range(2))
    with used.attach(), watched.attach("passive=true") as socket:
        watched.workspace.wait_for(residency="hibernated")
        with pytest.raises(ConnectionClosed, match="1012"):
            list(socket)
        assert used.workspace.view()["residency"] == "resident"
    used.workspace.wait_for(residency="hibernated")


@pytest.mark.contract
def test_processes_are_listed_and_signalled(ws):
    def pids(command):
        return [one["pid"] for one in ws.json("GET", "/processes")["data"] if one["cmdline"] == command]

    def signal(pid, **fields):
        return ws.request("POST", f"/processes/{pid}/signal", json={"signal": "SIGTERM", **fields})

    for only_leader in (False, True):
        ws.start("sleep 777 & exec sleep 888")
        (leader,) = wait_until(lambda: pids("sleep 777") and pids("sleep 888"), "both")
        assert signal(leader, only_leader=only_leader).status_code == 204
        wait_until(
            lambda left=only_leader: not pids("sleep 888") and bool(pids("sleep 777")) == left, "the end"
        )
    (child,) = (one for one in ws.json("GET", "/processes")["data"] if one["cmdline"] == "sleep 777")
    assert (child["comm"], child["state"], child["rss_bytes"] > 0) == ("sleep", "S", True)
    assert refusal(signal(child["pid"], signal="SIGNOPE"))[2] == "invalid_signal"
    assert [refusal(signal(pid))[0] for pid in (1, 999_999)] == [422, 404]


def test_each_kind_of_call_needs_its_own_permission(ws):
    token = ws.json("POST", "/tool-tokens", json={"tools": ["files"]})["token"]
    for path, tool in (("/processes", "process"), ("/pty/a", "pty"), ("/git/status?path=a", "git")):
        response = ws.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        assert (response.status_code, response.json()["error"]["details"]["tool"]) == (403, tool)
