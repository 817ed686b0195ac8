"""Each action, as a program on the desktop gets it."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from client.support import eventually, refused
from mcp_servers.workspaces.driver import OnKey, connect
from slow.desktop.using import do, held, notes, picture, show_page, show_terminal

HARD = "Żółć ñ 東京 <a|b> ~`^\"' 🙂"
MANY = "".join(map(chr, range(0x4E00, 0x4E00 + 60)))


def test_text_arrives_exactly(machine, computer):
    show_terminal(machine, "cat >/tmp/t")
    steps = [
        do("type", f"{HARD}\r\n{MANY}\t"),
        do("key", "Caps_Lock"),
        do("type", "aB"),
        do("key", "capslock"),
    ]
    steps += [do("pasteText", text, paste_chord="shift+Insert") for text in (HARD, MANY * 10)]
    assert computer.act([*steps, do("key", "x Return", repeat=2)]).ok
    expected = f"{HARD}\n{MANY}\taB{HARD}{MANY * 10}x\nx\n"
    eventually(lambda: machine.read("/tmp/t").endswith(b"x\nx\n"))
    assert machine.read("/tmp/t").decode() == expected


def test_a_click_comes_before_the_text_after_it_in_a_browser(machine, computer):
    show_page(machine, "/")
    assert computer.act([do("left_click", coordinate=[640, 400]), do("type", f"{HARD}{MANY}\n")]).ok
    assert eventually(lambda: notes(machine)) == [f"None: {HARD}{MANY}"]


def test_the_mouse_and_chords_reach_a_page(machine, computer):
    show_page(machine, "/events")
    reply = computer.act(
        [
            do("left_click", "shift", coordinate=[100, 400]),
            do("double_click", coordinate=[200, 400]),
            do("triple_click", coordinate=[300, 400]),
            do("right_click", coordinate=[400, 400]),
            do("middle_click", coordinate=[450, 400]),
            do("left_click_drag", start_coordinate=[500, 400], coordinate=[600, 500]),
            do("mouse_move", coordinate=[700, 400]),
            do("left_mouse_down"),
            do("left_mouse_up", coordinate=[700, 450]),
            do("key", "ctrl+B"),
            do("hold_key", "F2", duration=0.1),
            do("scroll", scroll_direction="down", scroll_amount=1),
            do("wait", duration=0.1),
            do("cursor_position"),
        ]
    )
    assert (reply.ok, reply.cursor, reply.results[-1].output) == (True, (700, 450), "X=700,Y=450")
    eventually(lambda: "wheel 0,1" in notes(machine))
    assert notes(machine) == [
        *("key Shift", "down 0 1 100,400 shift", "up 100,400"),
        *("down 0 1 200,400", "up 200,400", "down 0 2 200,400"),
        *("down 0 1 300,400", "up 300,400", "down 0 2 300,400", "down 0 3 300,400"),
        *("down 2 1 400,400", "down 1 1 450,400", "down 0 1 500,400", "up 600,500"),
        *("down 0 1 700,400", "up 700,450", "key Control ctrl", "key b ctrl", "key F2", "wheel 0,1"),
    ]


def test_pictures_have_the_screens_size_the_pointer_and_the_format(computer):
    assert not computer.status().running
    assert (computer.start(width=800, height=600).width, computer.start().width) == (800, 800)
    looks = [do("mouse_move", coordinate=[799, 599]), do("screenshot"), do("mouse_move", coordinate=[20, 20])]
    reply = computer.act([*looks, do("zoom", region=[0, 0, 100, 50])], screenshot=True)
    away, zoomed, there = (
        picture(one.data) for one in (reply.results[1].image, reply.results[3].image, reply.screenshot)
    )
    assert (away.size, zoomed.size, away.format) == ((800, 600), (800, 400), "PNG")
    assert len(away.crop((0, 0, 780, 580)).getcolors()) == 1 < len(there.crop((0, 0, 100, 50)).getcolors())
    rough, fine = (computer.screenshot(format="jpeg", quality=quality).data for quality in (1, 100))
    assert (picture(rough).format, len(rough) < len(fine)) == ("JPEG", True)


def test_a_pixel_predicate_waits_for_exactly_those_pixels(daemon, machine, computer):
    here, away = do("mouse_move", coordinate=[20, 20]), do("mouse_move", coordinate=[500, 500])
    pixels = (
        picture(computer.act([here], screenshot=True).screenshot.data).convert("RGBA").crop((0, 0, 50, 50))
    )
    regions = [{"region": [0, 0, 50, 50], "sha256": hashlib.sha256(pixels.tobytes()).hexdigest()}]

    def completion(action, **more):
        predicate = {"timeout_ms": 300, "regions": regions, **more}
        reply = computer.act([action], screenshot=True, pixel_predicate=predicate)
        assert bool(reply.screenshot) == reply.pixel_completion.matched == reply.ok
        return reply.pixel_completion.reason, reply.cursor

    assert completion(away) == ("pre_satisfied", (20, 20))
    assert completion(away, allow_pre_satisfied=True) == ("timeout", (500, 500))
    with connect(daemon.env) as server:
        predicate = {"timeout_ms": 100, "regions": regions}
        unmatched = OnKey(server, machine.key).begin("computer", **away, pixel_predicate=predicate).result()
        assert (unmatched.is_error, [block.type for block in unmatched.content]) == (True, ["text"])
    assert completion(here) == ("matched", (20, 20))


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (do("left_click", coordinate=[1280, 0]), "off_screen"),
        (do("left_click_drag", start_coordinate=[0, 800], coordinate=[1, 1]), "off_screen"),
        (do("zoom", region=[0, 0, 1281, 800]), "off_screen"),
        (do("key", "ctrl+Retrun"), "invalid_key"),
        (do("type", "a\x1b"), "invalid_key"),
    ],
)
def test_a_bad_action_is_named_and_none_of_its_batch_runs(client, shared_machine, action, reason):
    computer = client.get(shared_machine.key).computer
    with refused(reason) as caught:
        computer.act([do("mouse_move", coordinate=[7, 7]), action])
    assert caught.value.details["index"] == 1
    assert computer.act([]).cursor != (7, 7)


def test_nothing_stays_held_after_a_failure_or_a_cancel(daemon, machine, computer):
    assert computer.act([do("left_mouse_down")]).ok
    assert held(machine) == (0, 1)
    failed = computer.act([do("pasteText", "nobody takes it"), do("mouse_move", coordinate=[7, 7])])
    assert (failed.results[0].error.code, failed.results[1].skipped) == ("paste_not_taken", True)
    assert held(machine) == (0, 0)
    with connect(daemon.env) as server:
        actions = [do("left_mouse_down"), do("hold_key", "ctrl+shift", duration=100)]
        call = OnKey(server, machine.key).begin("computer_batch", actions=actions)
        eventually(lambda: held(machine) == (2, 1))
        call.cancel()
        eventually(lambda: held(machine) == (0, 0))


@pytest.mark.parametrize("victim", ["Xtigervnc", "-f 'helpers.* [d]esktop '"])
def test_a_crash_is_reported_once_and_the_next_call_works(machine, computer, victim):
    def kill():
        machine.sh(f"pkill -9 {victim}; while pgrep Xtigervnc; do sleep .05; done")

    computer.start()
    kill()
    computer.stream()
    with refused("desktop_crashed"):
        computer.act([do("key", "Return")])
    with ThreadPoolExecutor() as threads:
        computer.start()
        holding = threads.submit(computer.act, [do("hold_key", "shift", duration=5)])
        eventually(lambda: held(machine)[0])
        kill()
        with refused("desktop_crashed"):
            holding.result()
    computer.start()
    assert computer.screenshot().width == 1280


def test_the_menu_starts_a_terminal_that_asks_for_a_password_and_ends_with_its_shell(machine, computer):
    machine.run("pkill xterm; pkill chromium; while pgrep 'xterm|chromium'; do sleep .1; done")
    menu = [do("right_click", coordinate=[300, 200]), do("wait", duration=1), do("key", "Down Return")]
    assert computer.act(menu).ok
    eventually(lambda: machine.run("pgrep -P $(pgrep -x xterm) bash").exit_code == 0)
    ask = """python3 -c 'import getpass; print(getpass.getpass())' </dev/null >/tmp/typed; exit"""
    assert computer.act([do("wait", duration=1), do("type", f"{ask}\n")]).ok
    eventually(lambda: machine.run("pgrep -f 'import getpas[s]'").exit_code == 0)
    assert computer.act([do("wait", duration=1), do("type", "secret\n")]).ok
    eventually(lambda: machine.run("pgrep -x xterm").exit_code == 1)
    assert machine.read("/tmp/typed") == b"secret\n"
