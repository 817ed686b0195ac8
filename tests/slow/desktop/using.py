"""Helpers for the tests of the desktop and the browser."""

import base64
import io
from pathlib import Path

from harness import wait_until
from PIL import Image

SITE = "http://localhost:8000"
BACKGROUND = (230, 244, 234)
_HELD = """from Xlib.display import Display
x = Display(':0')
print(sum(map(int.bit_count, x.query_keymap())), x.screen().root.query_pointer().mask >> 8)"""


def open_desktop(daemon):
    """With no network, since Chromium has errands of its own."""
    workspace = daemon.open(template="python-node-browser", computer_use=True, egress={"mode": "none"})
    workspace.write("app.py", Path(__file__).with_name("app.py").read_bytes())
    workspace.sh("touch notes; mkfifo ready; python3 app.py >ready 2>/dev/null & read <ready")
    return workspace


def notes(workspace):
    return workspace.read("notes").decode().splitlines()


def show_page(workspace, path):
    workspace.write("notes", b"")
    workspace.sh(f"chromium {SITE}{path} >/dev/null 2>&1 &")
    workspace.sh("until pgrep -x openbox; do sleep .1; done")

    def is_painted():
        reply = workspace.json(
            "POST", "/computer/actions", json={"actions": [do("wait", duration=0.5)], "screenshot": True}
        )
        return picture(base64.b64decode(reply["screenshot"]["data"])).getpixel((5, 700)) == BACKGROUND

    # Until then Chromium drops input.
    wait_until(is_painted, "the page")


def show_terminal(workspace, command):
    """It has the focus when this returns."""
    workspace.write("terminal.sh", f"stty -icanon; {command}".encode())
    workspace.sh("xterm -title ours -e sh terminal.sh >/dev/null 2>&1 &")
    focus = "from Xlib.display import Display; print(Display().get_input_focus().focus.get_wm_name())"
    wait_until(lambda: workspace.run(f'python3 -c "{focus}"').stdout == "ours\n", "the terminal", 300)


def held(workspace):
    """How many keys are down, and the mask of the buttons that are."""
    return tuple(map(int, workspace.sh(f'python3 -c "{_HELD}"').split()))


def picture(data):
    return Image.open(io.BytesIO(data))


def do(action, text=None, **more):
    return {"action": action, **({} if text is None else {"text": text}), **more}
