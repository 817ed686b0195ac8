import base64
import hashlib
import json

import pytest
from harness import wait_until

NDJSON = {"Accept": "application/x-ndjson"}


def events(response):
    assert response.is_success
    for line in response.iter_lines():
        event = json.loads(line)
        yield event | {"data": base64.b64decode(event.get("data", ""))}


def test_output_keeps_its_bytes(ws):
    assert ws.run(r"printf 'a\377\000b\r\n'; printf '\376' >&2").stdout_bytes == b"a\xff\0b\r\n"


@pytest.mark.heavy
def test_a_gibibyte_gives_its_start_its_end_and_the_count_between(ws):
    # `yes` makes the bytes many times faster than an emulated `tr`.
    result = ws.run("echo FIRST; yes xxxxxxx | head -c 1G; echo LAST", max_output_bytes=1000)
    assert (result.exit_code, result.stdout[:6], result.stdout[-5:]) == (0, "FIRST\n", "LAST\n")
    assert result.excerpts["stdout"]["omitted_bytes"] == (1 << 30) + 11 - 1000


def test_unread_output_is_capped_and_a_read_shows_the_gap(ws):
    session = ws.start("yes")
    wait_until(lambda: ws.json("GET", f"/exec/{session}")["stdout_size"] > 40 << 20, "a flood")
    size = ws.json("POST", f"/exec/{session}/cancel")["stdout_size"]
    assert ws.read_output(session, stdout_offset=0, max_bytes=4)["stdout"] == {"offset": 0, "data": b"y\ny\n"}
    assert ws.read_output(session, stdout_offset=1 << 20)["stdout"]["offset"] == size - (4 << 20)


def test_a_follower_gets_every_byte_even_past_the_cap(ws):
    expected = ws.sh("head -c 12M /dev/urandom | tee /tmp/noise | md5sum").split()[0]
    with ws.daemon.api.stream(
        "POST", f"{ws.path}/exec", json=ws.command("cat /tmp/noise"), headers=NDJSON
    ) as stream:
        seen = list(events(stream))
    assert seen[-1]["session"]["exit_code"] == 0
    assert hashlib.md5(b"".join(event["data"] for event in seen)).hexdigest() == expected


def test_reconnecting_neither_skips_nor_repeats(ws):
    session = ws.start("for i in $(seq 50); do echo $i; sleep .05; done")
    seen, ended, connections = b"", False, 0
    while not ended:
        connections += 1
        params = {"follow": True, "stdout_offset": len(seen)}
        with ws.daemon.api.stream("GET", f"{ws.path}/exec/{session}/output", params=params) as stream:
            event = next(events(stream))
        seen, ended = seen + event["data"], event["type"] == "exit"
    assert connections > 2
    assert seen.split() == [b"%d" % number for number in range(1, 51)]


def test_without_follow_the_stream_has_what_exists_now(ws):
    session = ws.start("echo so far; sleep 99")
    wait_until(lambda: ws.json("GET", f"/exec/{session}")["stdout_size"], "output")
    assert [event["data"] for event in events(ws.request("GET", f"/exec/{session}/output"))] == [b"so far\n"]
    params = {"follow": True, "close_on_disconnect": True}
    with ws.daemon.api.stream("GET", f"{ws.path}/exec/{session}/output", params=params) as stream:
        next(events(stream))
    assert ws.read_output(session, wait_ms=30_000)["session"]["canceled"]
