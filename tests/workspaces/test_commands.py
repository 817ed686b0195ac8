import base64
import uuid

import pytest
from harness import refusal, wait_until

pytestmark = pytest.mark.contract


def test_commands_run_as_user_with_sudo(ws):
    assert ws.sh("id -u; whoami; pwd; echo $HOME; sudo id -u").split() == [
        "1000",
        "user",
        *["/home/user"] * 2,
        "0",
    ]
    assert ws.run("sudo true").stderr == ""
    assert ws.sh("id -u; id -ru", user="root").split() == ["0", "0"]
    assert ws.sh("grep -E 'CapEff|SigIgn|SigBlk' /proc/self/status | cut -f2 | sort -u") == "0" * 16


@pytest.mark.parametrize("child", ["(while :; do echo t; sleep .2; done)", "sleep 777"])
def test_a_background_child_does_not_hold_the_result(ws, child):
    result = ws.run(f"{child} & echo $! >/tmp/child; echo up")
    assert (result.exit_code, "up" in result.stdout.split()) == (0, True)
    assert ws.sh("sleep .5; kill $(cat /tmp/child) && echo alive") == "alive"


def test_a_timeout_keeps_output_and_leaves_no_orphan(ws):
    script = "printf step1; setsid sh -c 'trap \"\" TERM; sleep 3; touch /tmp/late' & sleep 99"
    result = ws.run(script, timeout_ms=1000)
    assert (result.timed_out, result.stdout, result.exit_code) == (True, "step1", -1)
    assert ws.run("pgrep -f '[t]ouch /tmp/late' || test -e /tmp/lat[e]").exit_code == 1


def test_stdin_is_empty_unless_given(ws):
    assert ws.sh("cat; echo eof") == "eof"
    rg = "/run/keyvm/agent/loader --library-path /run/keyvm/agent/lib /run/keyvm/agent/usr/bin/rg"
    assert ws.sh(f"cd $(mktemp -d); echo needle >hay; {rg} needle") == "hay:needle"
    content = bytes(range(256)) * 4000
    assert ws.sh("wc -c </dev/stdin", stdin=base64.b64encode(content).decode()) == str(len(content))


def test_no_pager_waits(ws):
    commit = "commit refs/heads/main\\ncommitter a <a@b> 0 +0000\\ndata 1\\nx\\n"
    commits = f"for i in $(seq 300); do printf '{commit}'; done"
    make = f"cd $(mktemp -d); git init -q; {commits} | git fast-import --quiet"
    assert ws.sh(f"{make}; git log", max_output_bytes=1 << 20).count("commit ") == 300


def test_set_e_ends_only_its_own_command(ws):
    assert ws.run("set -eu; false").exit_code == 1
    assert ws.sh("echo next") == "next"


def test_values_keep_their_spaces_and_quotes(ws):
    ws.sh("mkdir -p '/tmp/two words'")
    printed = ws.sh('printf "%s|%s" "$V" "$PWD"', env={"V": "a  b'c$d"}, cwd="/tmp/two words")
    assert printed == "a  b'c$d|/tmp/two words"
    assert ws.sh("echo $PATH", env={"PATH": "/x:/usr/bin"}) == "/x:/usr/bin"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cat <<'EOF'\n$a `b` \\\nEOF", "$a `b` \\"),
        ("echo a # comment", "a"),
        ("echo 東京 !! >/dev/stdout; exit 0; echo no", "東京 !!"),
        ("echo a > >(sleep .1; cat)", "a"),
        ("yes | head -1", "y"),
        pytest.param("x='" + "🐙" * 90_000 + "'; echo ${#x} $(env | grep -c KEYVM_)", "90000 0", id="360 KB"),
    ],
)
def test_any_text_that_bash_accepts_runs_as_written(ws, script, expected):
    assert ws.sh(script) == expected


@pytest.mark.slow_when_emulated
def test_a_fast_exit_never_loses_output(ws):
    for session in [ws.start("echo bad >&2; exit 7") for _ in range(100)]:
        reply = ws.read_output(session, wait_ms=30_000)
        assert (reply["stderr"]["data"], reply["session"]["exit_code"]) == (b"bad\n", 7)


@pytest.mark.slow_when_emulated
def test_running_out_of_memory_is_explained_and_survived(daemon):
    small = daemon.open(caps={"memory_mib": 256})
    at_once = small.run("python3 -c \"x=b'1'*(2<<30)\"")
    assert "MemoryError" in at_once.stderr or at_once.out_of_memory
    assert small.run("python3 -c \"x=[]\nwhile 1: x.append(b'1'*(8<<20))\"").out_of_memory
    assert small.sh("echo ok") == "ok"


def test_nothing_that_a_user_does_to_python_or_processes_breaks_the_agent(daemon):
    workspace = daemon.open()
    workspace.run("sudo rm -rf /usr/bin/python3* /usr/lib/python3*; kill -9 1; sudo kill -INT 1; sudo kill 1")
    workspace.run("sudo pkill -9 -f python")
    workspace.run("sudo kill -9 -1")
    assert workspace.sh("echo ok") == "ok"


@pytest.mark.slow_when_emulated
def test_an_old_command_is_remembered_with_its_output(ws):
    first = ws.run("echo out; echo err >&2; exit 3")
    for _ in range(20):
        ws.sh("", argv=["true"])
    again = ws.run("echo twice", session_id=first.session_id)
    assert (again.stdout, again.stderr, again.exit_code) == ("out\n", "err\n", 3)
    assert (again.ended_at, again.created) == (first.ended_at, False)
    assert ws.json("POST", f"/exec/{first.session_id}/cancel")["canceled"] is False
    assert '"exit_code":3' in ws.request("GET", f"/exec/{first.session_id}/output?follow=true").text


def test_a_session_id_runs_once(ws):
    body = ws.command("echo x >>/tmp/once")
    assert [ws.json("POST", "/exec", json=body)["created"] for _ in range(3)] == [True, False, False]
    ws.json("POST", "/exec/run", json=body)
    assert ws.read("/tmp/once") == b"x\n"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"argv": ["no-such-program"]}, "no-such-program"),
        ({"cwd": "/no/where"}, "/no/where"),
        ({"cwd": "/root"}, "Permission denied"),
        ({"user": "stranger"}, "stranger"),
    ],
)
def test_a_command_that_cannot_start_says_why(ws, fields, named):
    session = ws.json("POST", "/exec", json=ws.command("true") | fields)
    assert (session["state"], named in session["error"]) == ("failed_to_start", True)


def test_bad_requests(ws):
    assert refusal(ws.request("POST", "/exec", json=ws.command("a\0b")))[0] == 422
    assert refusal(ws.request("POST", "/exec", json=ws.command("true", burst="sometimes")))[0] == 422
    assert refusal(ws.request("GET", f"/exec/{uuid.uuid4().hex}"))[::2] == (404, "session_not_found")


def wait_for_output(ws, session):
    wait_until(lambda: ws.read_output(session)["stdout"]["data"], "output")


def test_cancel_asks_first_and_then_kills(ws):
    polite = ws.start("trap 'echo bye; exit 3' TERM; echo hi; sleep 99 & wait")
    stubborn = ws.start("trap '' TERM; echo hi; sleep 99")
    for session in (polite, stubborn):
        wait_for_output(ws, session)
    assert ws.json("POST", f"/exec/{polite}/cancel")["exit_code"] == 3
    for _ in range(2):
        ended = ws.json("POST", f"/exec/{stubborn}/cancel", json={"grace_ms": 100})
        assert (ended["canceled"], ended["term_signal"], ended["exit_code"]) == (True, 9, -1)


def test_signal(ws):
    session = ws.start("sleep 99")
    assert refusal(ws.request("POST", f"/exec/{session}/signal", json={"signal": "NOPE"}))[0] == 422
    ws.json("POST", f"/exec/{session}/signal", json={"signal": "SIGUSR1"})
    assert ws.read_output(session, wait_ms=30_000)["session"]["term_signal"] == 10


def test_stdin_frames_may_repeat(ws):
    session = ws.start("cat", stdin_open=True)

    def offer(data, offset, close=False):
        body = {"data": base64.b64encode(data).decode(), "offset": offset, "close": close}
        return ws.request("POST", f"/exec/{session}/stdin", json=body)

    assert [offer(b"ab", 0).json(), offer(b"ab", 0).json()] == [{"offset": 2}] * 2
    assert refusal(offer(b"z", 9))[2] == "stdin_offset_mismatch"
    assert [offer(b"c", 2, True).json(), offer(b"c", 2, True).json()] == [{"offset": 3}] * 2
    assert ws.read_output(session, wait_ms=30_000)["stdout"]["data"] == b"abc"
    assert refusal(offer(b"d", 3))[2] == "stdin_closed"
